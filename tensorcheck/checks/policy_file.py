"""Reads a policy from tensorcheck.toml."""

import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorcheck.checks.policy import FORBIDDABLE, KINDS, Policy, PolicyRule
from tensorcheck.core import words
from tensorcheck.core.dtypes import parse_dtype
from tensorcheck.core.errors import UsageError, cause_of
from tensorcheck.storage import opened

if TYPE_CHECKING:
    from tensorcheck.checks.conditions import Condition

FILE_NAME = "tensorcheck.toml"


def find_policy_file() -> str | None:
    """The nearest one, from the working directory upwards."""
    folder = os.getcwd()
    while not os.path.lexists(path := os.path.join(folder, FILE_NAME)):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return os.path.relpath(path)


def read_policy(path: str) -> Policy:
    import tomllib

    opened.note(path)
    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
        fields = _fields(table, _POLICY_KEYS, misplaced=_RULE_KEYS, belongs="in a [[rule]]")
    except UnicodeDecodeError:
        raise UsageError(f"{path}: it is not UTF-8. Save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path}: {cause_of(error)}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    fields.pop("version", None)
    folder = os.path.dirname(path)
    paths = [
        each if "://" in each else os.path.normpath(os.path.join(folder, each)) for each in fields.pop("paths", ())
    ]
    return Policy(**fields, paths=paths, source=path)


Keys = Mapping[str, tuple[str, Callable[[Any], Any]]]  # From a key to its field, and to what reads its value.


def _fields(table: Mapping[str, Any], keys: Keys, *, misplaced: Keys, belongs: str) -> dict[str, Any]:
    fields = {}
    for key, value in table.items():
        if key not in keys:
            hint = f". It belongs {belongs}" if key in misplaced else words.suggestion(key, keys)
            raise UsageError(f"unknown key '{key}'{hint or '. The keys are ' + ', '.join(keys)}")
        try:
            fields[keys[key][0]] = keys[key][1](value)
        except UsageError as error:
            raise UsageError(f"{key} {error}" if key == "rule" else f"{key}: {error}") from None
    return fields


def _expect(test: Callable[[Any], bool], what: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not test(value):
            raise UsageError(f"expected {what}, not {value!r}")
        return value

    return read


_text = _expect(lambda value: isinstance(value, str) and bool(value), "text in quotes")
_switch = _expect(lambda value: isinstance(value, bool), "true or false")
_bound = _expect(lambda value: type(value) in (int, float) and 0 <= value < math.inf, "a number of 0 or more")
_shape = _expect(
    lambda value: isinstance(value, list) and all(n == "*" or (type(n) is int and n >= 0) for n in value),
    'a list of lengths, with "*" for any',
)


def _one_of(*choices: str) -> Callable[[Any], Any]:
    return _expect(lambda value: value in choices, words.listing([f'"{choice}"' for choice in choices], last="or"))


def _each(read: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    """One value may stand for a list of one."""
    return lambda value: list(map(read, value if isinstance(value, list) else [value]))


def _condition(value: Any) -> "Condition":
    from tensorcheck.checks.conditions import Condition

    return Condition(_text(value))


def _rules(tables: Any) -> list[PolicyRule]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError("must be written [[rule]], with double brackets")
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rule = PolicyRule(**_fields(table, _RULE_KEYS, misplaced=_POLICY_KEYS, belongs="above the first [[rule]]"))
            if table.keys() <= {"files", "tensors", "severity"}:
                raise UsageError("it checks and allows nothing")
        except UsageError as error:
            raise UsageError(f"{number}: {error}") from None
        patterns = ", ".join([*rule.files, *rule.tensors])
        label = f"rule {number} ({patterns})" if patterns else f"rule {number}"
        rules.append(rule._replace(label=label, in_file=True))
    return rules


_RULE_KEYS: Keys = {
    "files": ("files", _each(_text)),
    "tensors": ("tensors", _each(_text)),
    "assert": ("conditions", _each(_condition)),
    "allow": ("allow", lambda value: [kind for word in _each(_one_of(*KINDS))(value) for kind in KINDS[word]]),
    "fixed-mask": ("fixed_mask", _switch),
    "forbid": ("forbid", _each(_one_of(*FORBIDDABLE))),
    "dtype": ("dtypes", _each(lambda value: parse_dtype(_text(value)))),
    "shape": ("shape", _shape),
    "required": ("required", _switch),
    "severity": ("severity", _one_of("error", "warning")),
}
_POLICY_KEYS: Keys = {
    "version": ("version", _expect(lambda value: value == 1, "1, the only version that this tensorcheck reads")),
    "paths": ("paths", _each(_text)),
    "include": ("include", _each(_text)),
    "exclude": ("exclude", _each(_text)),
    "exclude-file": ("exclude_files", _each(_text)),
    "assume-dtype": ("assume_dtype", lambda value: parse_dtype(_text(value))),
    "max-global-norm": ("max_global_norm", _bound),
    "allow-fill": ("allow_fill", _switch),
    "strict": ("strict", _switch),
    "rule": ("rules", _rules),
}
