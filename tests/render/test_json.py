"""The schema is held to the types from which the JSON is made."""

import json
import typing
from importlib.resources import files

import pytest

from tensorcheck.cli.main import COMMANDS
from tensorcheck.core.inventory import Fate
from tensorcheck.core.report import Finding
from tensorcheck.jobs.diff.results import Diff
from tensorcheck.jobs.evaluate import Evaluated
from tensorcheck.jobs.gradcheck.results import Gradchecks
from tensorcheck.jobs.pipeline.results import Pipelined
from tensorcheck.jobs.scan import Scan
from tensorcheck.jobs.timeline.results import Timeline
from tensorcheck.jobs.trace.results import Trace
from tensorcheck.render.json import keys_of

SCHEMA = json.loads(files("tensorcheck").joinpath("report.schema.json").read_text())
BODIES = {"scan": Scan, "eval": Evaluated, "gradcheck": Gradchecks, "diff": Diff, "timeline": Timeline}
BODIES["trace"] = Trace
BODIES |= dict.fromkeys(("clip", "cast", "run"), Pipelined)


def resolved(schema):
    """Through references, lists and nulls."""
    if "$ref" in schema:
        return resolved(SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return resolved(schema["anyOf"][0])
    return resolved(schema["items"]) if "items" in schema else schema


def leaves(hint):
    if typing.get_origin(hint) in (None, typing.Literal):
        return [hint]
    return [leaf for argument in typing.get_args(hint) for leaf in leaves(argument)]


def hold(hints, schema, where):
    schema = resolved(schema)
    kinds = {leaf for hint in hints for leaf in leaves(hint)} - {type(None)}
    if literals := [kind for kind in kinds if typing.get_origin(kind) is typing.Literal]:
        assert set(schema.get("enum", typing.get_args(literals[0]))) == set(typing.get_args(literals[0])), where
    elif kinds in ({str}, {bool}, {int}) and "type" in schema and schema["type"] != "object":
        assert {str: "string", bool: "boolean", int: "integer"}[kinds.pop()] in (
            *schema["type"],
            schema["type"],
        ) or "pattern" in schema, where
    records = [kind for kind in kinds if hasattr(kind, "_fields") and kind is not Finding]
    if "description" in schema and len(records) > 1:  # The rows of a print step are described as tensors.
        records = [record for record in records if "first_nonfinite" not in record._fields]
    if not records:
        return
    fields = {}
    for record in records:
        for (key, _), hint in zip(keys_of(record), typing.get_type_hints(record).values(), strict=True):
            fields.setdefault(key, []).append(hint)
        always = {key for key, optional in keys_of(record) if not optional}
        assert set(schema.get("required") or schema.get("else", {}).get("required", ())) <= always, where
    assert fields.keys() == schema["properties"].keys(), where
    for key, own in fields.items():
        hold(own, schema["properties"][key], f"{where}.{key}")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_schema_has_the_fields_of_the_types(command):
    (branch,) = [each["then"] for each in SCHEMA["allOf"] if command in each["if"]["properties"]["command"]["enum"]]
    hold([BODIES[command]], branch, command)


def test_the_schema_has_every_fate():
    assert list(SCHEMA["properties"]["coverage"]["properties"]) == [fate.value for fate in Fate]
