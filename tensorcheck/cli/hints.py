"""What to do about a finding, in the command line's words."""

import math
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorcheck.checks.changes import CastEffect
from tensorcheck.checks.differences import Compared
from tensorcheck.checks.values import Examined, NonFinite
from tensorcheck.core.report import Finding, Report

if TYPE_CHECKING:
    from tensorcheck.numerics.difference import Difference

_ABSURD_SHARE = 0.5


def with_hints(report: Report[Any]) -> Report[Any]:
    findings = [each._replace(hint=hint) if (hint := _hint(each)) else each for each in report.findings]
    return replace(report, findings=findings)


def _hint(finding: Finding) -> str:
    name = finding.tensor or ""
    match finding.rule, finding.data:
        case "nonfinite", NonFinite() as bad:
            return _for_nonfinite(bad, name)
        case "nonfinite", Compared(found=found) if found and not found.unmatched.total:
            return f"If it is a mask, pass --allow {shlex.quote(name + ':nan')}, or :inf"
        case "unwritten", Examined() as seen if seen.unwritten_as and finding.severity == "error":
            return "If that is meant, pass --allow-fill"
        case "fill", _:
            return "Choose other bounds or another type, or leave the tensor out with --exclude"
        case "global-norm", _:
            return "--sort l2 shows the largest parts"
        case "overflow", CastEffect(overflow="error"):
            return f"Pass --overflow saturate or --exclude {shlex.quote(name)}"
        case "imaginary", CastEffect(overflow="error" | "saturate"):
            return "--overflow raw allows that"
        case "different", Compared(found=found) as pair if found:
            return _tolerances(pair, found)
    return ""


def _for_nonfinite(bad: NonFinite, name: str) -> str:
    if bad.each.tensor.nan_is_fill and "nan" in bad.kinds:
        return "NaN is its declared fill value: if these are gaps and not a blow-up, pass --allow-fill"
    if bad.occasion == "scale":
        return "Find the cause, or leave the tensor out with --exclude"
    if bad.kinds == ("-inf",) and not bad.cause:
        return f"If it is a mask, pass --allow {shlex.quote(name + ':-inf')}"
    return ""


def _tolerances(pair: Compared, found: "Difference") -> str:
    """None that would let almost anything pass."""
    from tensorcheck.jobs.diff.results import Enough, rounded_up

    atol, rtol = Enough.for_(found)
    typical = float(found.reference.value) / math.sqrt(pair.b.tensor.size)
    flags = []
    if atol and (atol < typical or not typical) and not (pair.a.tensor.is_quantized or pair.b.tensor.is_quantized):
        flags.append(f"--atol {atol:g}")
    if rtol and rtol < _ABSURD_SHARE:
        flags.append(f"--rtol {rtol:g}")
    if atol and len(flags) < 2 and found.relative_l2 < _ABSURD_SHARE:
        flags.append(f"--max-rel-l2 {rounded_up(found.relative_l2):g}")
    return f"{' or '.join(flags)} would pass" if flags else ""
