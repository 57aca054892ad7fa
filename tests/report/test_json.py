"""The `cli` fixture holds every report to the schema, so the schema must be able to refuse one."""

import json
from importlib.resources import files

import numpy as np
from jsonschema import Draft202012Validator

from tensorcheck.cli import COMMANDS

SCHEMA = json.loads(files("tensorcheck").joinpath("report.schema.json").read_text())


def test_every_command_has_a_body():
    assert sorted(SCHEMA["properties"]["command"]["enum"]) == sorted(COMMANDS)


def test_the_schema_refuses_a_wrong_field(cli):
    np.save("x.npy", [1.0])
    report = cli("scan", "x.npy").report
    assert not Draft202012Validator(SCHEMA).is_valid(report | {"totals": report["totals"] | {"nan": "many"}})
