"""Traces a program's text. The line that has `# origin` is where its NaN or Inf is born. `# cured:` gives what
replaces a line in the program's healthy twin.
"""

import json
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

from conftest import SCHEMA

import tensorcheck

TRACE = [sys.executable, "-m", "tensorcheck", "trace"]


def origin_line(text):
    return next(number for number, line in enumerate(text.splitlines(), 1) if "# origin" in line)


def cured(text):
    twin = re.sub(r"^( *).*# cured: (.*)$", r"\1\2", text, flags=re.MULTILINE)
    assert twin != text
    return twin


def in_a_block(text, **options):
    """The JSON report."""
    Path("program.py").write_text(text)
    tracer = tensorcheck.trace(**options)
    with warnings.catch_warnings(action="ignore"):
        try:
            with tracer:
                runpy.run_path(str(Path("program.py").absolute()))
        except tensorcheck.NumericsError:
            assert not tracer.report.ok
        else:
            assert tracer.report.ok
    return tracer.report.to_dict()


def by_command(text, *flags, arguments=(), **more):
    """The exit code, the JSON report and all that the program has printed."""
    Path("s.py").write_text(text)
    done = subprocess.run([*TRACE, "--format=json", *flags, "s.py", *arguments], capture_output=True, text=True, **more)
    SCHEMA.validate(report := json.loads(done.stdout))
    return done.returncode, report, done.stderr


def assert_fails_at_its_origin(text, **options):
    """Returns the origin."""
    report = in_a_block(text, **options)
    assert report["status"] == "failed", report
    assert report["origin"]["line"] == origin_line(text), report["findings"]
    return report["origin"]
