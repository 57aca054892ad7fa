"""Reads a policy from tensorcheck.toml."""

import math
import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tensorcheck.core import words
from tensorcheck.core.dtypes import parse_dtype
from tensorcheck.core.errors import UsageError, cause_of, require_local
from tensorcheck.core.locations import Url, location, without_secrets
from tensorcheck.core.selection import Selection
from tensorcheck.core.tensor import ReadOptions
from tensorcheck.files.storage import opened
from tensorcheck.policy import (
    DIFF_MATCHES,
    DIFF_ORDERS,
    FORBIDDABLE,
    DiffPolicy,
    DiffRule,
    Policy,
    PolicyRule,
    Tolerances,
    allowed_by,
    relative_limit,
)

if TYPE_CHECKING:
    from tensorcheck.policy.conditions import Condition


def read_policy(path: str) -> Policy:
    with _open_toml(path) as table:
        fields = _parse_table(table, _POLICY_KEYS, misplaced=_RULE_KEYS, belongs="in a [[rule]]")
    fields.pop("version", None)
    is_blank = not fields
    fields.pop("diff", None)
    fields["rules"] = [*fields.get("rules", ()), *fields.pop("allow", ())]
    folder = os.path.dirname(path)
    paths = [
        each if isinstance(each, Url) else os.path.normpath(os.path.join(folder, each))
        for each in fields.pop("paths", ())
    ]
    selection = _pop_selection(fields)
    return Policy(**fields, paths=paths, selection=selection, source=path, is_blank=is_blank)


def read_allowances(path: str) -> Policy:
    """Reads only the file's `allow` entries, which apply to every command."""
    rules = read_policy(path).rules
    allowances = [PolicyRule(rule.files, rule.tensors, allow=rule.allow, in_file=True) for rule in rules if rule.allow]
    return Policy(allowances, source=path if allowances else None)


def read_diff_policy(path: str, *, named: bool) -> DiffPolicy:
    """Reads the [diff] table and the `allow` entries. A file given with --config must have one of the two."""
    allowances = read_allowances(path).rules
    with _open_toml(path) as table:
        if "diff" not in table and not allowances:
            if named:
                raise UsageError("the file has no [diff] table")
            return DiffPolicy()
        policy = _diff_table(table.get("diff", {}))
    return policy._replace(allow=[*allowances, *policy.allow], source=path)


@contextmanager
def _open_toml(path: str) -> Iterator[Mapping[str, Any]]:
    """Yields the parsed file. Any error in reading it, or inside the `with` block, gets the path as a prefix."""
    import tomllib

    require_local(path, "a policy")
    opened.note(path)
    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
        yield table
    except UnicodeDecodeError:
        raise UsageError(f"{path}: the file is not UTF-8. Save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path}: {cause_of(error)}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _pop_selection(fields: dict[str, Any]) -> Selection:
    """Takes the fields that choose tensors and how they are read out of `fields`."""
    read = ReadOptions(**{name: fields.pop(name) for name in ReadOptions._fields if name in fields})
    return Selection(**{name: fields.pop(name) for name in Selection._fields if name in fields}, read=read)


KeyTable = Mapping[str, tuple[str, Callable[[Any], Any]]]  # For each TOML key: its field's name, and its parser.


def _parse_table(
    table: Mapping[str, Any], keys: KeyTable, *, misplaced: Container[str] = (), belongs: str = ""
) -> dict[str, Any]:
    """Parses a table's values into fields. For a key in `misplaced`, the error says where it `belongs`."""
    fields = {}
    for key, value in table.items():
        if key not in keys:
            hint = f". It belongs {belongs}" if key in misplaced else words.suggestion(key, keys)
            raise UsageError(f"unknown key '{key}'{hint or '. The keys are ' + ', '.join(keys)}")
        field, parse = keys[key]
        try:
            fields[field] = parse(value)
        except UsageError as error:
            raise UsageError(f"{key} {error}" if key == "rule" else f"{key}: {error}") from None
    return fields


def _expect(test: Callable[[Any], bool], what: str) -> Callable[[Any], Any]:
    """A parser that returns a value unchanged if it passes the test. `what` describes such a value."""

    def read(value: Any) -> Any:
        if not test(value):
            texts = value if isinstance(value, list) else [value]
            raise UsageError(f"expected {what}, not {without_secrets(repr(value), map(str, texts))}")
        return value

    return read


_text = _expect(lambda value: isinstance(value, str) and bool(value), "text in quotes")
_boolean = _expect(lambda value: isinstance(value, bool), "true or false")
_limit = _expect(lambda value: type(value) in (int, float) and 0 <= value < math.inf, "a number of 0 or more")
_shape = _expect(
    lambda value: isinstance(value, list) and all(n == "*" or (type(n) is int and n >= 0) for n in value),
    'a list of lengths, with "*" for any',
)


def _one_of(*choices: str) -> Callable[[Any], Any]:
    return _expect(lambda value: value in choices, words.listing([f'"{choice}"' for choice in choices], last="or"))


def _list_of(read: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    """A parser for a list, where a single value stands for a list of one."""
    return lambda value: list(map(read, value if isinstance(value, list) else [value]))


def _condition(value: Any) -> "Condition":
    from tensorcheck.policy.conditions import Condition

    return Condition(_text(value))


def _allowance(value: Any) -> PolicyRule:
    return PolicyRule.allowing(_text(value))._replace(in_file=True)


def _tables(read: Callable[[Mapping[str, Any], int], Any], heading: str) -> Callable[[Any], list[Any]]:
    """A parser for an array of [[heading]] tables. An error gives the table's number."""

    def read_all(tables: Any) -> list[Any]:
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError(f"must be written [[{heading}]], with double brackets")
        rules = []
        for number, table in enumerate(tables, 1):
            try:
                rules.append(read(table, number))
            except UsageError as error:
                raise UsageError(f"{number}: {error}") from None
        return rules

    return read_all


def _rule(table: Mapping[str, Any], number: int) -> PolicyRule:
    rule = PolicyRule(**_parse_table(table, _RULE_KEYS, misplaced=_POLICY_KEYS, belongs="above the first [[rule]]"))
    if table.keys() <= {"files", "tensors", "severity"}:
        raise UsageError("the rule checks and allows nothing")
    patterns = ", ".join([*rule.files, *rule.tensors])
    return rule._replace(label=f"rule {number} ({patterns})" if patterns else f"rule {number}", in_file=True)


def _diff_rule(table: Mapping[str, Any], number: int) -> DiffRule:
    fields = _parse_table(table, _DIFF_RULE_KEYS, misplaced=_DIFF_KEYS, belongs="above the first [[diff.rule]]")
    if not (tensors := fields.pop("tensors", ())) or not fields:
        raise UsageError("the rule needs tensors, and rtol, atol or max-rel-l2")
    return DiffRule(tensors, Tolerances(**fields), f"diff rule {number} ({', '.join(tensors)})")


def _diff_table(table: Any) -> DiffPolicy:
    if not isinstance(table, dict):
        raise UsageError("must be written [diff], with single brackets")
    fields = _parse_table(table, _DIFF_KEYS, misplaced=_DIFF_RULE_KEYS, belongs="in a [[diff.rule]]")
    selection = _pop_selection(fields)
    tolerances = Tolerances._make(fields.pop(name, None) for name in Tolerances._fields)
    return DiffPolicy(tolerances, **fields, selection=selection)


def renames_in(value: Any) -> list[tuple[str, str]]:
    """Parses one [REGEX, TEXT] pair, or a list of such pairs."""
    pairs = value if isinstance(value, list) and all(isinstance(each, list | tuple) for each in value) else [value]
    if not all(isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise UsageError(f"expected [REGEX, TEXT] or a list of those, not {value!r}")
    return [(pattern, text) for pattern, text in pairs]


_SHARED_KEYS: KeyTable = {
    "include": ("include", _list_of(_text)),
    "exclude": ("exclude", _list_of(_text)),
    "exclude-file": ("exclude_files", _list_of(_text)),
    "assume-dtype": ("assume_dtype", lambda value: parse_dtype(_text(value))),
    "strict": ("strict", _boolean),
}
_TOLERANCE_KEYS: KeyTable = {
    "rtol": ("rtol", _limit),
    "atol": ("atol", _limit),
    "max-rel-l2": ("max_rel_l2", lambda value: relative_limit(value) if isinstance(value, str) else _limit(value)),
}
_DIFF_RULE_KEYS: KeyTable = {"tensors": ("tensors", _list_of(_text)), **_TOLERANCE_KEYS}
_DIFF_KEYS: KeyTable = {
    **_TOLERANCE_KEYS,
    **_SHARED_KEYS,
    "strip-prefix": ("prefixes", _list_of(_text)),
    "rename": ("renames", renames_in),
    "common": ("common", _boolean),
    "allow": ("allow", _list_of(_allowance)),
    "sort": ("order", _one_of(*DIFF_ORDERS)),
    "match": ("match", _one_of(*DIFF_MATCHES)),
    "as-stored": ("as_stored", _boolean),
    "rule": ("rules", _tables(_diff_rule, "diff.rule")),
}
_RULE_KEYS: KeyTable = {
    "files": ("files", _list_of(_text)),
    "tensors": ("tensors", _list_of(_text)),
    "assert": ("conditions", _list_of(_condition)),
    "allow": ("allow", lambda value: [each for word in _list_of(_text)(value) for each in allowed_by(word)]),
    "fixed-mask": ("fixed_mask", _boolean),
    "forbid": ("forbid", _list_of(_one_of(*FORBIDDABLE))),
    "dtype": ("dtypes", _list_of(lambda value: parse_dtype(_text(value)))),
    "shape": ("shape", _shape),
    "required": ("required", _boolean),
    "severity": ("severity", _one_of("error", "warning")),
}
_POLICY_KEYS: KeyTable = {
    "version": ("version", _expect(lambda value: value == 1, "1, the only version that this tensorcheck reads")),
    "paths": ("paths", _list_of(lambda value: location(_text(value)))),
    **_SHARED_KEYS,
    "max-global-norm": ("max_global_norm", _limit),
    "allow": ("allow", _list_of(_allowance)),
    "allow-fill": ("allow_fill", _boolean),
    "rule": ("rules", _tables(_rule, "rule")),
    "diff": ("diff", _diff_table),
}
