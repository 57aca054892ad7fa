"""Numbers and lists, worded for messages."""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import islice

_MAX_CANDIDATES = 5000  # A typo is compared with at most this many names, since each comparison is slow.
_MIN_SIMILARITY = 0.5  # A name is suggested if about this share of its characters match what was typed.


def count(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as "1 tensor" or "2,000 tensors"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def number(value: float | Decimal | str | None, digits: int = 4) -> str:
    """A number to `digits` significant digits. Integers, and whole parts under a million, are written in full."""
    if value is None:
        return "-"
    if isinstance(value, int | str):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    if 10**digits <= abs(float(value)) < 1e6:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} {unit}" if unit == "B" or nbytes >= 100 else f"{nbytes:.1f} {unit}"


def percent(part: float, whole: float) -> str:
    """A share in percent. A share that is not exactly none or all is never rounded to 0% or 100%."""
    share = 100 * part / whole
    if share >= 1000:
        return f"{number(share)}%"
    if 99.9 < share < 100:
        return ">99.9%"
    return "<0.01%" if 0 < share < 0.01 else f"{share:.3g}%"


def shape(lengths: Sequence[int | str]) -> str:
    return "×".join(map(str, lengths)) or "scalar"


def index(position: Iterable[int]) -> str:
    return "[" + ", ".join(map(str, position)) + "]"


def listing(items: Sequence[str], most: int = 5, last: str = "and") -> str:
    """Items as "a, b and c". A long list is cut to "a, b and 7 more"."""
    if len(items) > most + 1:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


def first_of(items: Sequence[str], total: int) -> str:
    """The first few of `total` items, followed by "…" if there are more."""
    return ", ".join(items if len(items) >= total else [*items, "…"])


def kinds(*, inf: object, nan: object) -> str:
    """One of "Inf", "NaN", "Inf and NaN" or nothing, by which of the arguments are true."""
    return " and ".join(label for label, present in (("Inf", inf), ("NaN", nan)) if present)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence to append to an error, or an empty string if no known name is similar."""
    from difflib import get_close_matches

    nearest = get_close_matches(typed, list(islice(known, _MAX_CANDIDATES)), n=1, cutoff=_MIN_SIMILARITY)
    return f". Did you mean '{nearest[0]}'?" if nearest else ""
