import json
import os
from importlib.resources import files
from typing import NamedTuple

import pytest
from hypothesis import settings
from jsonschema import Draft202012Validator

from tensorcheck.arrays import numerics
from tensorcheck.arrays.numerics import twin
from tensorcheck.cli import main
from tensorcheck.policy.catalog import all_rules

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


SCHEMA = Draft202012Validator(json.loads(files("tensorcheck").joinpath("report.schema.json").read_text()))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    @property
    def tensors(self):
        return {tensor["name"]: tensor for file in self.report["files"] for tensor in file["tensors"]}

    @property
    def totals(self):
        return self.report["totals"]

    @property
    def said(self):
        """The messages of all errors and findings, without the flags that accept them."""
        items = self.report["errors"] + self.report["findings"]
        return " ".join(item["message"].partition(". To accept it: ")[0] for item in items)

    @property
    def rules(self):
        return [finding["rule"] for finding in self.report["findings"]]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def text(capsys):
    """Runs a command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = main(
            [os.fspath(argument) if isinstance(argument, os.PathLike) else str(argument) for argument in arguments]
        )
        outcome = Outcome(code, *capsys.readouterr())
        assert "internal error" not in outcome.err, outcome.err
        return outcome

    return run


@pytest.fixture
def cli(text):
    """Runs a command line, for its JSON report, which must fit the schema."""

    def run(*arguments):
        outcome = text(*arguments, "--format", "json")
        if outcome.out:
            SCHEMA.validate(outcome.report)
            assert {finding["rule"] for finding in outcome.report["findings"]} <= all_rules().keys()
        return outcome

    return run


@pytest.fixture(params=["baseline", "avx2", "avx512", "numpy"])
def kernel(request, monkeypatch):
    """Makes each build of the kernels the active one in turn. A CPU that lacks one repeats the one below."""
    if request.param == "numpy" or numerics.kernels is twin:
        monkeypatch.setattr(numerics, "kernels", twin)
        yield twin
        return
    numerics.kernels.instruction_set(numerics.INSTRUCTION_SETS.index(request.param))
    yield numerics.kernels
    numerics.kernels.instruction_set(2)
