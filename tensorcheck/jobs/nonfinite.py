"""Decides which NaN and Inf are acceptable, and words the findings about the others."""

import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorcheck.core import globs, words
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Finding
from tensorcheck.core.tensor import Tensor
from tensorcheck.jobs.inputs import Selected
from tensorcheck.jobs.measure import mark_nonfinite
from tensorcheck.numerics.decode import NONFINITE_KINDS
from tensorcheck.numerics.stats import Stats

KINDS = {"nan": ("nan",), "inf": ("+inf", "-inf"), "+inf": ("+inf",), "-inf": ("-inf",)}
LABELS = {"nan": "NaN", "+inf": "+Inf", "-inf": "-Inf"}


class Allowance(NamedTuple):
    pattern: str
    kinds: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "Allowance":
        pattern, _, kind = text.rpartition(":")  # Keras's names end in ":0".
        if not pattern or kind.lower() not in KINDS:
            raise UsageError(f"'{text}' is not GLOB:KIND, where KIND is nan, inf, +inf or -inf")
        return Allowance(pattern, KINDS[kind.lower()])


def allowed_kinds(each: Selected, allowances: Sequence[Allowance], *, allow_fill: bool) -> set[str]:
    allowed = {"nan"} if allow_fill and each.tensor.nan_is_fill else set()
    for pattern, kinds in allowances:
        if any(globs.matches(tensor.name, pattern) for tensor in each.names):
            allowed.update(kinds)
    return allowed


def present(stats: Stats, without: Collection[str] = ()) -> tuple[str, ...]:
    return tuple(kind for kind, count in stats.by_kind.items() if count and kind not in without)


def counted(stats: Stats, kinds: Collection[str] = NONFINITE_KINDS) -> str:
    """As in "3 NaN and 1 +Inf"."""
    return words.listing([f"{n:,} {LABELS[kind]}" for kind, n in stats.by_kind.items() if n and kind in kinds])


def counted_at(tensor: Tensor, stats: Stats, kinds: Collection[str], where: str) -> str:
    total = sum(stats.by_kind[kind] for kind in kinds)
    share = f"({words.percent(total, tensor.size)})" if 1 < total < tensor.size else ""
    return " ".join(filter(None, (counted(stats, kinds), share, where)))


def advice(tensor: Tensor, kinds: Collection[str]) -> str:
    """A sentence to append, where they may be there on purpose."""
    if tensor.nan_is_fill and "nan" in kinds:
        return ". NaN is its declared fill value: if these are gaps and not a blow-up, pass --allow-fill"
    return f". If it is a mask, pass --allow {shlex.quote(tensor.name + ':-inf')}" if tuple(kinds) == ("-inf",) else ""


def unwritten_finding(each: Selected, allowed: Collection[str], *, allow_fill: bool) -> Finding | None:
    tensor = each.tensor
    if not tensor.gaps or tensor.gaps.are_values:
        return None
    size, fill, first, _ = tensor.gaps
    message = f"{size:,} of {words.count(tensor.size, 'value')} never written, first at {words.index(first)}"
    kinds = [kind for kind in NONFINITE_KINDS if tensor.dtype.inexact and mark_nonfinite(tensor.dtype, [kind], fill)]
    if kinds and not allow_fill and kinds[0] not in allowed:
        message += f". Readers will get {LABELS[kinds[0]]} there: if that is meant, pass --allow-fill"
        return Finding("unwritten", "error", each.file.path, tensor.name, message)
    return Finding("unwritten", "warning", each.file.path, tensor.name, message)
