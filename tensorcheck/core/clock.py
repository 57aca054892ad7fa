"""What the numbers of a tensor of dates or time spans mean."""

import re
import warnings
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

NOT_A_TIME = np.iinfo(np.int64).min  # NumPy's NaT, which xarray writes as it is.
DAY = 86_400
_UNIX_EPOCH_DAY = 2_440_588  # As a Julian day number.
_SECONDS = {"W": 7 * DAY, "D": DAY, "h": 3600, "m": 60, "s": 1} | {
    unit: Fraction(1, 1000**power) for power, unit in enumerate(("ms", "us", "ns", "ps", "fs", "as"), 1)
}
_CF_UNITS = {
    "weeks?": "W",
    "d|days?": "D",
    "h|hrs?|hours?": "h",
    "mins?|minutes?": "m",
    "s|secs?|seconds?": "s",
    "ms|msecs?|millisec(ond)?s?": "ms",
    "us|microsec(ond)?s?": "us",
    "ns|nanoseconds?": "ns",
}
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian", "julian")


class Clock(NamedTuple):
    tick: Fraction  # The seconds that a 1 stands for.
    epoch: Fraction | None = None  # The seconds from the calendar's day 0 to what a 0 stands for. None for time spans.
    calendar: str = "proleptic_gregorian"

    @staticmethod
    def of_numpy(dtype: np.dtype[Any]) -> "Clock":
        """Months and years are not all as long, so such values must be converted to `linear_type` first."""
        unit, count = np.datetime_data(linear_type(dtype))
        epoch = Fraction(_UNIX_EPOCH_DAY * DAY) if dtype.kind == "M" else None
        return Clock(Fraction(_SECONDS.get(unit, 1)) * count, epoch)

    @staticmethod
    def of_cf(units: str, calendar: str) -> "Clock | None":
        """For units such as "days since 2000-01-01", or "days" for a span. None if cftime cannot read them."""
        name, since, start = re.sub(r"\s+", " ", units.strip()).partition(" since ")
        unit = next((unit for pattern, unit in _CF_UNITS.items() if re.fullmatch(pattern, name.lower())), None)
        tick = _SECONDS[unit] if unit else {("months", "360_day"): 30 * DAY}.get((name.lower(), calendar.lower()))
        if not tick or not since:
            return Clock(Fraction(tick)) if tick else None
        import cftime

        with suppress(ValueError, TypeError, OverflowError), warnings.catch_warnings(action="ignore"):
            date = cftime.num2date(0, f"seconds since {start}", calendar)
            decimals = re.search(r":\d\d?(\.\d+)", start)  # cftime stops at microseconds.
            seconds = date.toordinal() * DAY + 3600 * date.hour + 60 * date.minute + date.second
            return Clock(Fraction(tick), seconds + Fraction(f"0{decimals[1]}" if decimals else 0), date.calendar)
        return None

    def is_comparable(self, other: "Clock") -> bool:
        """Whether both count instants in the same world, or both count spans."""
        if self.epoch is None or other.epoch is None:
            return self.epoch is other.epoch
        return self.calendar == other.calendar or {self.calendar, other.calendar}.issubset(_REAL_CALENDARS)

    def text(self, value: float | Decimal) -> str:
        """As in "2020-01-31", "2020-01-31T06:30:00" or, for a span, "90 min"."""
        seconds = Fraction(value) * self.tick
        seconds = seconds if isinstance(value, int) else round(seconds, 6)
        if self.epoch is None:
            return span_text(float(seconds))
        import cftime

        day, rest = divmod(self.epoch + seconds, DAY)
        try:
            with warnings.catch_warnings(action="ignore"):
                date = cftime.datetime.fromordinal(day, self.calendar).isoformat().partition("T")[0]
        except (ValueError, OverflowError):
            return f"{value:g}"
        whole, decimals = int(rest), f"{float(rest % 1):.9f}".rstrip("0").lstrip("01").rstrip(".")
        return f"{date}T{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimals}" if rest else date


def linear_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if np.datetime_data(dtype)[0] not in ("Y", "M"):
        return dtype.newbyteorder("=")
    return np.dtype("M8[D]" if dtype.kind == "M" else "m8[s]")


def span_text(seconds: float) -> str:
    units = ("days", DAY), ("h", 3600), ("min", 60)
    unit, length = next((each for each in units if abs(seconds) >= each[1]), ("s", 1))
    return f"{seconds / length:.6g} {'day' if unit == 'days' and abs(seconds) == DAY else unit}"
