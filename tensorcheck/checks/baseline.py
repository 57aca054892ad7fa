"""Accepts the findings that an earlier scan's JSON report has too, unless they have grown."""

import json
import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from tensorcheck.checks.demands import Applied, Covered
from tensorcheck.checks.values import NonFinite, Strays
from tensorcheck.core import words
from tensorcheck.core.entries import FileEntry, TensorEntry, Totals
from tensorcheck.core.errors import UsageError, cause_of
from tensorcheck.core.report import Finding
from tensorcheck.core.wide import Number
from tensorcheck.storage import opened

_ROUNDING = Decimal("1.000000001")  # Another build may sum in another order.
_WIDE = ("min", "max", "absmax", "mean", "std", "l2")  # Beyond float64, these are strings.
_MUST_NOT_GROW = {
    "unwritten": ("unwritten",),
    "only-fill": ("missing", "nan"),
    "stops-early": ("missing", "unwritten", "nan"),
    "default-fill": ("missing",),
    "zero-rows": ("zeros",),
    "outlier": ("absmax",),
}
_COUNTS = {"nan": "nan", "+inf": "posinf", "-inf": "neginf"}

Place = tuple[str | None, str | None]  # A file, and a tensor.


class Sifted(NamedTuple):
    standing: list[Finding]
    accepted: list[Finding]
    notes: list[str]


def _same_file(path: str | None) -> str | None:
    return path if path is None or "://" in path else os.path.realpath(path)


def _entry(fields: Mapping[str, Any]) -> TensorEntry:
    known = {name: fields[name] for name in TensorEntry._fields if name not in TensorEntry._field_defaults}
    known.update((name, Decimal(fields[name])) for name in _WIDE if isinstance(fields[name], str))
    return TensorEntry(**known)


class Baseline:
    def __init__(self, path: str) -> None:
        opened.note(path)
        self.path = path
        try:
            with open(path, "rb") as file:
                self._read(json.load(file))
        except OSError as error:
            raise UsageError(f"{path}: {cause_of(error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
            raise UsageError(f"{path} is no JSON report of a scan. Write one with --report json:PATH") from None

    def _read(self, report: Mapping[str, Any]) -> None:
        if (report["schema"], report["command"]) != (1, "scan"):
            raise ValueError
        self._messages: dict[tuple[str, Place], list[str]] = {}
        for each in (*report["findings"], *report.get("accepted", ())):
            place = _same_file(each["file"]), each["tensor"]
            self._messages.setdefault((each["rule"], place), []).append(str(each["message"]))
        files = [(_same_file(file["path"]), file["tensors"]) for file in report["files"]]
        self._entries = {(path, fields["name"]): _entry(fields) for path, tensors in files for fields in tensors}
        self._global_norm: Number = Decimal(report["totals"]["global_norm"])

    def sift(self, findings: Sequence[Finding], files: Sequence[FileEntry], totals: Totals) -> Sifted:
        paths = {file.path: _same_file(file.path) for file in files}
        entries: dict[Place, TensorEntry] = {
            (paths[file.path], entry.name): entry for file in files for entry in file.tensors
        }
        sifted, met = Sifted([], [], []), set()
        for finding in findings:
            place = paths.get(finding.file or "") or _same_file(finding.file), finding.tensor
            met.add((finding.rule, place))
            if (finding.rule, place) not in self._messages:
                sifted.standing.append(finding)
            elif growth := self._growth(finding, place, entries.get(place), totals):
                sifted.standing.append(finding._replace(message=f"{finding.message}; in the baseline {growth}"))
            else:
                sifted.accepted.append(finding)
        if mended := [
            place[1] or "" for rule, place in self._messages if (rule, place) not in met and place in entries
        ]:
            sifted.notes.append(f"Mended since {self.path}, which would accept them again: {words.listing(mended)}")
        if entries and not entries.keys() & self._entries.keys():
            sifted.notes.append(f"{self.path} has none of these tensors. Its paths count from the working directory")
        return sifted

    def _growth(self, finding: Finding, place: Place, now: TensorEntry | None, totals: Totals) -> str | None:
        """How it was better then, if it was."""
        before, data = self._entries.get(place), finding.data
        if finding.rule == "assert" and isinstance(data, Covered | Applied):
            return self._condition_growth(finding, data, place, totals)
        if finding.rule == "global-norm" and _exceeds(totals.global_norm, self._global_norm):
            return f"it was {words.number(self._global_norm, 9)}"
        if isinstance(data, Strays) and finding.message not in self._messages[finding.rule, place]:
            return "the NaN outside the mask were others"  # Only the message has their number.
        if now is None or before is None:
            return None if now is before else "it was not measured"
        if finding.rule in ("dtype", "shape") and getattr(now, finding.rule) != getattr(before, finding.rule):
            return f"it was {getattr(before, finding.rule)}"
        fields: Sequence[str] = _MUST_NOT_GROW.get(finding.rule, ())
        if finding.rule == "nonfinite":
            fields = [_COUNTS[kind] for kind in (data.kinds if isinstance(data, NonFinite) else _COUNTS)]
        for field in fields:
            if _exceeds(getattr(now, field) or 0, getattr(before, field) or 0):
                return f"its {field} was {words.number(getattr(before, field), 9)}"
        if finding.rule == "nonfinite" and now.nonfinite * before.elements > before.nonfinite * now.elements:
            return f"it had {words.count(before.elements, 'value')}"
        if finding.rule == "nonfinite" and _has_moved(now, before):
            return f"the first was at {words.index(before.first_nonfinite or ())}"
        return None

    def _condition_growth(self, finding: Finding, data: Covered | Applied, place: Place, totals: Totals) -> str | None:
        now: dict[str, Any] = {"global_norm": totals.global_norm}
        before: dict[str, Any] = {"global_norm": self._global_norm}
        if isinstance(data, Covered):
            if place not in self._entries:
                return "it was not measured"
            now, before = now | data.entry._asdict(), before | self._entries[place]._asdict()
        for condition in data.rule.conditions:
            if condition.is_global == isinstance(data, Applied) and finding.message == condition.failure(now):
                # A report has no other record of which condition failed than its text in the message.
                if not any(f"'{condition.text}'" in message for message in self._messages["assert", place]):
                    return "it was not found"
                if condition.is_further_off(now, before):
                    return condition.figures(before, "was")
        return None


def _exceeds(now: Number, before: Number) -> bool:
    return now > (before if isinstance(before, int) else Decimal(before) * _ROUNDING)


def _has_moved(now: TensorEntry, before: TensorEntry) -> bool:
    """Whether there is certainly a NaN or Inf where there was none."""
    first, known = now.first_nonfinite, before.first_nonfinite
    if not first or not known or now.shape != before.shape:
        return False
    return first < known or (first > known and now.nonfinite >= before.nonfinite)
