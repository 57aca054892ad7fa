"""Writes the tables of docs/rules.md and the JSON schema from the code. Run it after changing a rule or a result."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tensorcheck.core.dtypes import Array
from tensorcheck.core.findings import Fate, Finding, Kind
from tensorcheck.core.wide import Number
from tensorcheck.features.diff.results import Diff
from tensorcheck.features.evaluate.results import Evaluated
from tensorcheck.features.gradcheck.results import Gradchecks
from tensorcheck.features.scan.results import Scan
from tensorcheck.features.timeline.results import Timeline
from tensorcheck.features.trace.results import Trace
from tensorcheck.features.transform.results import PipelineResult
from tensorcheck.policy.catalog import all_rules
from tensorcheck.report import Report
from tensorcheck.report.json import SCHEMA, ErrorEntry, FindingEntry, keys_of

RULES_PAGE = Path(__file__).with_name("rules.md")
SCHEMA_FILE = Path(__file__).parents[1] / "tensorcheck" / "report.schema.json"

BODIES = {
    Scan: ["scan"],
    PipelineResult: ["clip", "cast", "run"],
    Evaluated: ["eval"],
    Gradchecks: ["gradcheck"],
    Diff: ["diff"],
    Timeline: ["timeline"],
    Trace: ["trace"],
}
# Fields that earlier reports of this schema lack. They are always written, and yet cannot be required.
ADDED_LATER = {
    "Check": "order mode checked left_out notes is_zero",
    "DiffEntry": "cosine",
    "DiffTotals": "share_compared relative_l2 bits_per_weight",
    "TriedTensor": "nonzero absmax",
}

_NUMBER = {"$ref": "#/$defs/Number"}
_DEFINITIONS = {
    "Number": {
        "description": "A string if it is not finite, or is beyond float64.",
        "type": ["number", "string"],
        "pattern": "^(NaN|-?Infinity|-?[0-9.]+e[-+][0-9]+)$",
    }
}
_PLAIN_TYPES = {
    Any: {},
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    str: {"type": "string"},
    float: _NUMBER,
    Decimal: _NUMBER,
    Number: _NUMBER,
    Array: {"type": "array", "items": {"type": ["number", "null"]}},
}
_HEADINGS = {Kind.FACT: "## Facts", Kind.GUESS: "## Guesses"}


def rules_page() -> str:
    """The page as it should be: the first table under each heading lists the rules of that kind."""
    page = RULES_PAGE.read_text("utf-8")
    for kind, heading in _HEADINGS.items():
        rules = sorted((rule for rule in all_rules().values() if rule.kind is kind), key=lambda rule: rule.name)
        rows = ["| rule | what it means |", "| --- | --- |", *(f"| `{rule.name}` | {rule.meaning} |" for rule in rules)]
        table = re.compile(r"(^\|.*\n)+", re.MULTILINE).search(page, page.index(heading))
        page = page[: table.start()] + "\n".join(rows) + "\n" + page[table.end() :]
    return page


def report_schema() -> str:
    definitions = dict(_DEFINITIONS)
    commands = []
    for body, names in BODIES.items():
        fields = _record(body, definitions)
        # A report of a command that could not run has none of the command's own fields.
        unless_error = {"if": {"properties": {"status": {"const": "error"}}}, "else": {"required": fields["required"]}}
        own = {"properties": fields["properties"], **unless_error}
        commands.append({"if": {"properties": {"command": {"enum": names}}}, "then": own})
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tensorcheck report",
        "description": "Later versions may add fields. Those here keep their meaning while `schema` is 1.",
        "type": "object",
        "required": ["schema", "command", "status", "findings", "errors"],
        "properties": {
            "schema": {"const": SCHEMA},
            "command": {"enum": [name for names in BODIES.values() for name in names]},
            "status": _schema(get_type_hints(Report.status.fget)["return"], definitions),
            "findings": _schema(list[Finding], definitions),
            "accepted": _schema(list[Finding], definitions),
            "errors": _schema(list[ErrorEntry], definitions),
            "notes": _schema(list[str], definitions),
            "coverage": {"type": "object", "properties": {fate.value: {"type": "integer"} for fate in Fate}},
        },
        "allOf": commands,
        "$defs": dict(sorted(definitions.items())),
    }
    return _indented(schema) + "\n"


def _schema(hint, definitions):
    """For a type as tensorcheck/report/json.py writes it."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in _PLAIN_TYPES:
        return _PLAIN_TYPES[hint]
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin in (Union, UnionType):
        choices = {json.dumps(schema): schema for schema in (_schema(each, definitions) for each in arguments)}
        return {"anyOf": list(choices.values())} if len(choices) > 1 else choices.popitem()[1]
    if origin is Mapping:
        return {"type": "object", "additionalProperties": _schema(arguments[1], definitions)}
    if origin in (Sequence, list, tuple):
        return {"type": "array", "items": _schema(arguments[0], definitions)}
    record = FindingEntry if hint is Finding else hint
    definitions[record.__name__] = _record(record, definitions)
    return {"$ref": f"#/$defs/{record.__name__}"}


def _record(record, definitions):
    properties, required = {}, []
    for (key, is_optional), hint in zip(keys_of(record), get_type_hints(record).values(), strict=True):
        if is_optional:  # It is left out, and never null.
            hint = reduce(operator.or_, (each for each in get_args(hint) if each is not NoneType))
        elif key not in ADDED_LATER.get(record.__name__, "").split():
            required.append(key)
        properties[key] = _schema(hint, definitions)
    return {"type": "object", "required": required, "properties": properties}


def _indented(value, depth=1):
    """JSON, with whatever is short on one line."""
    line = json.dumps(value)
    is_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if len(line) < 100 or is_names or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        items, brackets = [f"{json.dumps(key)}: {_indented(item, depth + 1)}" for key, item in value.items()], "{}"
    else:
        items, brackets = [_indented(item, depth + 1) for item in value], "[]"
    inner = ",\n".join("  " * depth + item for item in items)
    return f"{brackets[0]}\n{inner}\n{'  ' * (depth - 1)}{brackets[1]}"


GENERATED = {RULES_PAGE: rules_page, SCHEMA_FILE: report_schema}

if __name__ == "__main__":
    for path, generate in GENERATED.items():
        path.write_text(generate(), "utf-8")
