"""Runs the examples of a page of the docs, in a copy of the repository's samples."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tensorcheck.cli import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CUT = "[…]\n"  # Ends an example that shows only the start of the output.


def examples(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def needs_peers(example):
    return any(word in example for word in ("train.py", "siamese", "import torch", "timeline run", "bad-step"))


def run(kind, example, text):
    shutil.copytree(ROOT / "samples", "samples", dirs_exist_ok=True)
    if kind == "toml":
        Path("tensorcheck.toml").write_text(example)
    elif kind == "python":
        exec(example, {})
    elif kind == "pycon":
        assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, {}, "", "", 0)).failed
    elif kind == "console":
        *preparations, last = example.removeprefix("$ ").split("\n$ ")
        for line in preparations:
            _run_line(line, text)
        command, _, shown = last.partition("\n")
        printed = _command(shlex.split(command)[1:], text)[1]
        assert printed.startswith(shown.removesuffix(CUT)) if shown.endswith(CUT) else printed == shown
    elif kind == "sh":
        for line in example.splitlines():
            _run_line(line, text)


def _command(arguments, text):
    if arguments[0] != "trace":
        return text(*arguments)
    done = subprocess.run([sys.executable, "-m", "tensorcheck", *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout


def _run_line(line, text):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python" and arguments[0].startswith("samples/"):
        subprocess.run([sys.executable, *arguments], check=True)
    elif program == "tensorcheck" and "://" in line:  # Its server is not ours, so only its flags are tried.
        cli.get_command(None, arguments[0]).make_context(arguments[0], arguments[1:])
    elif program == "tensorcheck":
        assert _command(arguments, text)[0] == ("exit 1" in line), line
