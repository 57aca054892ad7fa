"""Reads the steps, times or dates in the names of a run's files or groups, to put them in order."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

MAX_TWO_DIGIT_YEARS = 50  # Two-digit years that lie further apart, as 99 and 00 do, may be of different centuries.

_NUMBER = r"\d+(?:[.p]\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_SIGNED_NUMBER = rf"(?:(?<=[_=])-)?{_NUMBER}"
_WORD_START = "(?<![a-z])"
_EXTENSIONS = re.compile(r"(\.([A-Za-z_]+|h5\w*|hdf5|he5|nc4|pt2))+$")
_RANK = re.compile(
    rf"(?i)-\d+-of-\d+|{_WORD_START}(rank|proc\w*?|node|shard|worker|[cg]pu|tile|domain|[tpd]p|r)[\W_]?\d+"
)
_METRIC = re.compile(
    rf"(?i){_WORD_START}(loss|acc(uracy)?|lr|f1(?=\D)|auc|iou|wer|ppl|bleu|score|seed)[\W_]?{_SIGNED_NUMBER}"
)
_EPOCH = re.compile(rf"(?i){_WORD_START}(?:epochs?|ep)[\W_]{{0,2}}(\d+)")
_STEP = re.compile(r"(?i)(?:steps?|iter(?:ation)?s?|cycle)[\W_]{0,2}(\d+)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = re.compile(rf"(?i){_WORD_START}({'|'.join(_MONTHS)})(uary|ruary|ch|il|e|y|ust|tember|ober|ember)?(?![a-z])")
_YEAR = r"(?:1[89]|2[01])\d\d"
_YEAR_FIRST = re.compile(rf"(?<!\d)({_YEAR})[-_./]?(0[1-9]|1[0-2])[-_./]?([0-3]\d)(?!\d)")
_YEAR_LAST = re.compile(rf"(?<!\d)(\d\d?)[-_.](\d\d?)[-_.]({_YEAR})(?!\d)")
_YEAR_LAST_JOINED = re.compile(rf"(?<!\d)((?!00)[0-3]\d)((?!00)[0-3]\d)({_YEAR})(?!\d)")
_YEAR_AND_MONTH = re.compile(rf"(?<!\d)({_YEAR})[-_](0[1-9]|1[0-2])()(?!\d)")
_AFTER_A_DATE = re.compile(r"(?:(?<![A-Za-z\d])|(?<=[\d_-][Tfh]))\d+")  # A time of day, or a forecast's lead time.
_UNIT_SYSTEMS: Sequence[Mapping[str, float]] = (
    {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12},
    {"fs": 1e-15, "ps": 1e-12, "ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400},
)
_LAST_NUMBER = re.compile(rf"(?<![\d.])(?P<number>{_NUMBER})(?P<unit>[A-Za-z]*)(?=\D*$)")
_SPELLED_MINUS = re.compile(rf"(?i){_WORD_START}(?:t|time|lag)?(?:m|minus_?|neg_?)\d+([.p]\d+)?\D*$")
_TIME_AFTER_HYPHEN = re.compile(rf"(?i){_WORD_START}(?:t|time|lag)-({_NUMBER})")
_YYMMDD = re.compile(r"(?<!\d)(\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?!\d)")
_DECIMAL = re.compile(r"(\d+)\.(\d+)")


class ParsedName(NamedTuple):
    sort_key: tuple[float, ...]  # Equal for the files of one checkpoint.
    label: str  # The name with * in place of its step, which is the same in every checkpoint.
    step: int | None = None
    time: float | None = None


class UnclearOrder(Exception):
    """The names allow more than one order. The message says why."""


def stem(name: str) -> str:
    return _EXTENSIONS.sub("", name.rstrip("/"))


def without_ranks(name: str) -> str:
    """The name without parts such as rank3 or -00001-of-00004, which number the files of one checkpoint."""
    return _RANK.sub("", name)


def is_numbered(name: str) -> bool:
    return bool(re.search(r"\d", without_ranks(stem(name))))


def parse_names(names: Sequence[str]) -> list[ParsedName]:
    """Parses numbered names. They are read together, since only the others tell what a number in one of them means."""
    stems = _mark_minus_signs(_in_one_unit([stem(name) for name in names]))
    if parsed := _by_dated_folders(stems) or _by_step_word(stems) or _by_date(stems):
        return parsed
    _refuse_unclear_numbers(stems)
    return _by_varying_numbers(stems)


def _refuse_unclear_numbers(names: Sequence[str]) -> None:
    """Raises UnclearOrder for the spellings whose plain numbers could give a wrong order."""
    if any(re.search(r"\d,\d", name) for name in names):
        raise UnclearOrder("a comma may be a decimal point or a thousands separator")
    years = [int(found[1]) for found in map(_YYMMDD.search, names) if found]
    if len(years) == len(names) and max(years) - min(years) > MAX_TWO_DIGIT_YEARS:
        raise UnclearOrder("their years have two digits, and may be of different centuries")
    m_means_model = all(re.fullmatch(r"m\d+", name) for name in names)
    if any(map(_SPELLED_MINUS.search, names)) and not m_means_model:
        raise UnclearOrder("the letters before a number may stand for a minus sign, as in t_m1")
    times = [found[1] for found in map(_TIME_AFTER_HYPHEN.search, names) if found]
    # Nobody writes -0 or -007 for a negative time, so these show that the hyphen is only a separator.
    if len(times) == len(names) and not any(re.fullmatch(r"0\d.*|[0.]+", time) for time in times):
        raise UnclearOrder("the hyphen before the time may be a minus sign")
    numbers_by_unit: dict[str, set[str]] = {}
    for found in filter(None, map(_LAST_NUMBER.search, map(_mask_ranks_and_metrics, names))):
        numbers_by_unit.setdefault(found["unit"], set()).add(found["number"])
    # Suffixes that share a number, as in 10u and 10v, name variables and not units.
    if len(numbers_by_unit) > 1 and not set.intersection(*numbers_by_unit.values()):
        raise UnclearOrder("their numbers are in different units")


def _in_one_unit(names: Sequence[str]) -> Sequence[str]:
    """Rewrites numbers with mixed units, such as 750k and 1M, or 900ms and 1s, as plain numbers."""
    numbers = [found for found in map(_LAST_NUMBER.search, names) if found]
    units = {found["unit"] for found in numbers}
    factors = next((system for system in _UNIT_SYSTEMS if units <= system.keys()), None)
    if len(numbers) < len(names) or len(units) < 2 or not factors:
        return names
    plain = [f"{float(found['number'].replace('p', '.')) * factors[found['unit']]:.15g}" for found in numbers]
    return [_LAST_NUMBER.sub(number, name, count=1) for name, number in zip(names, plain, strict=True)]


def _mark_minus_signs(names: Sequence[str]) -> list[str]:
    """Rewrites t-1.0 and t1.0 as t=-1.0 and t=1.0. A hyphen is a minus sign only if another name has none there."""
    prefixes = [re.split(r"\d", name, maxsplit=1)[0] for name in names]
    signed = {prefix for prefix in set(prefixes) if f"{prefix}-" in prefixes}
    return [
        f"{prefix}={name.removeprefix(prefix)}" if prefix in signed else name
        for name, prefix in zip(names, (prefix.removesuffix("-") for prefix in prefixes), strict=True)
    ]


def _mask_ranks_and_metrics(name: str) -> str:
    """Overwrites the numbers that give no order with #, so that the rest of the name keeps its offsets."""
    for pattern in (_RANK, _METRIC):
        name = pattern.sub(lambda found: "#" * len(found[0]), name)
    return name


def _label(name: str, spans: Sequence[tuple[int, int]]) -> str:
    """The name with * in place of these spans, and of the value of any metric."""
    for start, stop in sorted(spans, reverse=True):
        name = f"{name[:start]}*{name[stop:]}"
    return _METRIC.sub(r"\1*", name)


def _by_dated_folders(names: Sequence[str]) -> list[ParsedName] | None:
    """Parses paths such as 2024/01/02 and year=2024/month=1/u_06, whose numbers all count, from left to right."""
    if not all(re.match(rf"(\w+=)?{_YEAR}/(\w+=)?\d\d?(/|$)", name) for name in names):
        return None
    parsed = []
    for name in names:
        numbers = list(re.finditer(r"(?<![A-Za-z\d])\d+|(?<=[\d_/-][Tfh])\d+", _mask_ranks_and_metrics(name)))
        parsed.append(
            ParsedName(tuple(int(each[0]) for each in numbers), _label(name, [each.span() for each in numbers]))
        )
    return parsed


def _by_step_word(names: Sequence[str]) -> list[ParsedName] | None:
    """Parses names that all have a word for their step, such as epoch=3-step=400."""
    steps, epochs = [found for found in map(_STEP.search, names) if found], [_EPOCH.search(name) for name in names]
    # In step10.1, what follows the point may be part of a time, or a rank.
    if len(steps) < len(names) or any(re.match(r"[.p]\d", step.string[step.end() :]) for step in steps):
        return None
    parsed = []
    for name, epoch, step in zip(names, epochs, steps, strict=True):
        sort_key = (int(epoch[1]), int(step[1])) if epoch and all(epochs) else (int(step[1]),)
        label = _label(name, [found.span(1) for found in (epoch, step) if found])
        parsed.append(ParsedName(sort_key, label, int(step[1])))
    return parsed


def _by_date(names: Sequence[str]) -> list[ParsedName] | None:
    """Parses names that all hold a date in the same layout."""
    if any(map(_MONTH.search, names)):
        numeric = [_MONTH.sub(lambda found: f"-{_MONTHS.index(found[1].lower()) + 1:02}-", name) for name in names]
        numeric = [re.sub(r"[-_]+(?=\d)", "-", name) for name in numeric]
        if parsed := _parse_dates(numeric, _YEAR_FIRST, "ymd") or _parse_dates(numeric, _YEAR_LAST, "dmy"):
            return parsed
        raise UnclearOrder("they name months, but not as whole dates")
    if parsed := _parse_dates(names, _YEAR_FIRST, "ymd"):
        return parsed
    year_last = _YEAR_LAST_JOINED if all(map(_YEAR_LAST_JOINED.search, names)) else _YEAR_LAST
    day_first, month_first = _parse_dates(names, year_last, "dmy"), _parse_dates(names, year_last, "mdy")
    if day_first and month_first and _argsort(day_first) != _argsort(month_first):
        raise UnclearOrder("their dates may begin with the day or with the month")
    return day_first or month_first or _parse_dates(names, _YEAR_AND_MONTH, "ymd")


def _parse_dates(names: Sequence[str], pattern: re.Pattern[str], layout: str) -> list[ParsedName] | None:
    """`layout` says what the pattern's three groups hold: "dmy" is the day, the month and the year."""
    year, month, day = (layout.index(letter) + 1 for letter in "ymd")
    dates = [date for date in map(pattern.search, names) if date and int(date[month]) <= len(_MONTHS)]
    has_time_of_day = any(re.search(r"\dT\d|\d\d[-:]\d\d[-:]\d\d$", name) for name in names)
    # One date in all names may only be the day on which the run began.
    if len(dates) < len(names) or (len({date[0] for date in dates}) == 1 and not has_time_of_day):
        return None
    parsed = []
    for name, date in zip(names, dates, strict=True):
        times = list(_AFTER_A_DATE.finditer(_mask_ranks_and_metrics(name), date.end()))
        sort_key = (int(date[year]), int(date[month]), int(date[day] or 0), *(int(time[0]) for time in times))
        parsed.append(ParsedName(sort_key, _label(name, [found.span() for found in (date, *times)])))
    return parsed


def _argsort(parsed: Sequence[ParsedName]) -> list[int]:
    return sorted(range(len(parsed)), key=lambda at: parsed[at].sort_key)


def _by_varying_numbers(names: Sequence[str]) -> list[ParsedName]:
    """Parses each family of names that differ only in their numbers, such as u_0010 and u_0020."""
    masked = {name: _mask_ranks_and_metrics(name) for name in names}
    number = re.compile(r"\d+" if _point_separates_rank(list(masked.values())) else _SIGNED_NUMBER)
    names_by_pattern: dict[str, list[str]] = {}
    for name in names:
        names_by_pattern.setdefault(re.sub(r"#+", "#", number.sub("0", masked[name])), []).append(name)
    families = [_parse_family(family, number) for family in names_by_pattern.values()]
    by_name = dict(pair for family in families for pair in family)
    if len({len(parsed.sort_key) for parsed in by_name.values()}) > 1:
        raise UnclearOrder("they are numbered in different ways")
    family_keys = [[parsed.sort_key for _, parsed in family] for family in families if len(family) > 1]
    if family_keys and max(map(min, family_keys)) > min(map(max, family_keys)):  # One begins after another has ended.
        raise UnclearOrder("they are separate series, such as the stages of a run, and each may count from zero")
    if any(parsed.time is not None for parsed in by_name.values()):  # Beside t0.5, t1 is a time and not a step.
        return [by_name[name]._replace(step=None, time=by_name[name].sort_key[-1]) for name in names]
    return [by_name[name] for name in names]


def _parse_family(names: Sequence[str], number: re.Pattern[str]) -> list[tuple[str, ParsedName]]:
    rows = [list(number.finditer(_mask_ranks_and_metrics(name))) for name in names]
    if not rows[0]:
        raise UnclearOrder(f"{names[0]} has a metric, and no step")
    columns, parsed = _ordering_columns(list(zip(*rows, strict=True))), []
    for name, row in zip(names, rows, strict=True):
        sort_key = tuple(_value(row[column]) for column in columns)
        step, time = (int(sort_key[-1]), None) if row[columns[-1]][0].isdecimal() else (None, sort_key[-1])
        parsed.append((name, ParsedName(sort_key, _label(name, [row[at].span() for at in columns]), step, time)))
    return parsed


def _value(number: re.Match[str]) -> float:
    return int(number[0]) if number[0].isdecimal() else float(number[0].replace("p", "."))


def _point_separates_rank(names: Sequence[str]) -> bool:
    """Whether out.0010.1 is rank 1 of step 10: the ranks count from 0, and as decimal times they would be uneven."""
    decimals = {(int(found[1]), found[2]) for found in map(_DECIMAL.search, names) if found}
    wholes, fractions = {whole for whole, _ in decimals}, {fraction for _, fraction in decimals}
    if len(wholes) > 1 and len(fractions) > 1 and _counts_from(0, {int(each) for each in fractions}):
        times = sorted(float(f"{whole}.{fraction}") for whole, fraction in decimals)
        if len({round(later - earlier, 9) for earlier, later in pairwise(times)}) > 1:
            return True
    if len(set(map(len, fractions))) > 1 and any(re.fullmatch(r"[1-9]\d*0", each) for each in fractions):
        raise UnclearOrder("a number such as 1.10 may come before 1.9 or after it")
    return False


def _counts_from(start: int, values: set[float]) -> bool:
    return values == set(range(start, start + len(values)))


def _ordering_columns(columns: Sequence[Sequence[re.Match[str]]]) -> list[int]:
    """Which numbers of a family give its order, the most significant first. A column holds one number of every name."""
    values = [[_value(number) for number in column] for column in columns]
    varying = [at for at, column in enumerate(values) if len(set(column)) > 1]
    if len(varying) < 2 or _rise_together([values[at] for at in varying]):
        return varying or [len(columns) - 1]
    integers = [at for at in varying if columns[at][0][0].isdecimal()]
    if len(integers) == 1 and len(set(values[integers[0]])) == len(values[0]):
        return integers  # The decimals are metrics, as in weights.03-0.52.
    if _EPOCH.search(columns[0][0].string) and len(varying) == 2:
        return varying  # An epoch, and a step that starts anew in each epoch.
    ordering = [at for at in varying if at == varying[-1] or not _is_part_of_a_variable_name(columns[at][0])]
    return _without_rank_columns(ordering, values)


def _without_rank_columns(columns: Sequence[int], values: Sequence[Sequence[float]]) -> list[int]:
    """Drops the ranks that follow the step, as in out_0010_1. The columns that are left must agree on the order."""
    kept = [columns[0], *(at for at in columns[1:] if not _are_ranks(values[at]))]
    if not _rise_together([values[at] for at in kept]):
        raise UnclearOrder("they hold several numbers that vary")
    return kept


def _is_part_of_a_variable_name(number: re.Match[str]) -> bool:
    """Whether the number follows a letter directly, as in u10 and u100, and is no epoch."""
    return number.string[: number.start()][-1:].isalpha() and not _EPOCH.fullmatch(number.string[: number.end()])


def _are_ranks(values: Sequence[float]) -> bool:
    """Whether the values repeat, and count from 0 or 1 without a gap."""
    distinct = set(values)
    return len(distinct) < len(values) and (_counts_from(0, distinct) or _counts_from(1, distinct))


def _rise_together(columns: Sequence[Sequence[float]]) -> bool:
    """Whether one order of the names makes every column rise, so that it does not matter which one is the step."""
    rows = sorted(zip(*columns, strict=True))
    return all(a <= b for earlier, later in pairwise(rows) for a, b in zip(earlier, later, strict=True))
