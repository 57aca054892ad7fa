"""What to do about a finding, in the command line's words."""

import shlex
from dataclasses import replace
from typing import Any

from tensorcheck.checks.changes import CastEffect
from tensorcheck.checks.differences import Compared
from tensorcheck.checks.values import Examined, NonFinite
from tensorcheck.core.report import Finding, Report


def with_hints(report: Report[Any]) -> Report[Any]:
    return replace(report, findings=[finding._replace(hint=_hint(finding)) for finding in report.findings])


def _hint(finding: Finding) -> str:
    name = finding.tensor or ""
    match finding.rule, finding.data:
        case "nonfinite", NonFinite(occasion="scale"):
            return "Find the cause, or leave the tensor out with --exclude"
        case "nonfinite", NonFinite(each=each, kinds=kinds) if each.tensor.nan_is_fill and "nan" in kinds:
            return "NaN is its declared fill value: if these are gaps and not a blow-up, pass --allow-fill"
        case "nonfinite", NonFinite(kinds=("-inf",)):
            return f"If it is a mask, pass --allow {shlex.quote(name + ':-inf')}"
        case "unwritten", Examined() as seen if seen.unwritten_as and finding.severity == "error":
            return "If that is meant, pass --allow-fill"
        case "global-norm", _:
            return "--sort l2 shows the largest parts"
        case "overflow", CastEffect(overflow="error"):
            return f"Pass --overflow saturate or --exclude {shlex.quote(name)}"
        case "imaginary", CastEffect(overflow="error" | "saturate"):
            return "--overflow raw allows that"
        case "different", Compared(found=found) if found:
            from tensorcheck.jobs.diff.results import Enough

            flags = [f"--{flag} {value:g}" for flag, value in Enough.for_(found)._asdict().items() if value]
            return f"{' or '.join(flags)} would pass" if flags else ""
    return ""
