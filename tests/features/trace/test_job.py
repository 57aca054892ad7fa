"""One verdict for all of a program's processes, however they end."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from traced import TRACE, by_command, origin_line

WORK = """import multiprocessing as mp, os, subprocess, sys
import numpy as np
def work(value):
    return np.sqrt(np.array([value, 1.0]))  # origin
def report(value):
    print(work(value))
"""
MAIN = WORK + "if __name__ == '__main__':\n    "
CHILDREN = {
    "fork": "child = mp.get_context('fork').Process(target=report, args=[{}]); child.start(); child.join()",
    "a spawned pool": "print(mp.get_context('spawn').Pool(1).map(work, [{}]))",
    "subprocess": "subprocess.run([sys.executable, __file__, 'child'], env={{}}) if len(sys.argv) < 2 else report({})",
    "os._exit": "report({}); sys.stdout.flush(); os._exit(0)",
}


@pytest.mark.parametrize("start", CHILDREN.values(), ids=CHILDREN)
def test_a_fault_in_any_process(start):
    code, report, _ = by_command(MAIN + start.format(-1.0))
    assert (code, report["origin"]["line"]) == (1, origin_line(WORK))


def test_healthy_children_are_silent():
    code, report, _ = by_command(MAIN + CHILDREN["fork"].format(4.0))
    assert code == 0 and not report["findings"] and report["ops"]


def test_a_child_that_cannot_be_traced():
    code, report, _ = by_command(MAIN + "work(1.0); subprocess.run([sys.executable, '-I', '-m', 'this'])")
    assert code == 2 and "could not be traced" in report["errors"][0]["message"]


@pytest.mark.parametrize(("value", "code", "said"), [(-1.0, 1, "NaN is born at s.py:4"), (1.0, 2, "ended by SIGTERM")])
def test_the_report_survives_sigterm(value, code, said):
    Path("s.py").write_text(MAIN + f"report({value}); print('ready', flush=True); __import__('time').sleep(99)")
    process = subprocess.Popen([*TRACE, "s.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    next(line for line in process.stdout if line == "ready\n")
    process.send_signal(signal.SIGTERM)
    assert said in process.communicate()[0] and process.returncode == code


def test_the_traceback_is_pythons():
    Path("s.py").write_text("import numpy as np\ndef f(x):\n    return 2 * x[7] + 1\nprint(f(np.ones(2) * 2))")
    plain, traced = (
        subprocess.run([*start, "s.py"], capture_output=True, text=True) for start in ([sys.executable], TRACE)
    )
    assert traced.returncode == 2 and "IndexError" in plain.stderr and traced.stderr.startswith(plain.stderr)


def test_the_debugger_opens_in_the_users_frame():
    text = "import numpy as np\ndef f(secret):\n    print(np.sqrt(-secret))\nf(1234.5)"
    code, _, printed = by_command(text, "--pdb", input="p secret * 2\ncontinue\n")
    assert code == 1 and "2469.0" in printed and "s.py:3" in printed
