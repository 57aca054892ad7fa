"""NumPy programs: where a NaN or Inf is born, and when it does harm."""

from pathlib import Path

import numpy as np
import pytest
from traced import assert_fails_at_its_origin, in_a_block

import tensorcheck

HEAD = """import json, logging, math, numpy as np
x = np.array([4.0, -1.0, 0.0, 9.0])
gaps = np.array([1.0, np.nan, 3.0, 4.0])
"""
BAD = "bad = np.sqrt(x)  # origin\n"

FAULTS = {
    "printed": BAD + "print(bad.mean())",
    "in an f-string": BAD + "text = f'{bad[1]:.2f}'",
    "with % formatting": BAD + "text = 'mean %g' % bad.sum()",
    "with format": BAD + "text = '{}'.format(float(bad[1]))",
    "logged": BAD + "logging.warning('%s', bad)",
    "saved": BAD + "np.save('a', bad)",
    "saved as text": BAD + "np.savetxt('a', bad[None])",
    "saved as JSON": BAD + "json.dump({'a': bad.tolist()}, open('a', 'w'))",
    "saved to a map": BAD + "np.lib.format.open_memmap('a.npy', 'w+', float, (4,))[:] = bad",
    "as an integer": BAD + "bad.astype(np.uint8)",
    "assigned to integers": BAD + "np.zeros(4, int)[:] = bad",
    "raising": BAD + "int(bad[1])",
    "raising in LAPACK": BAD + "np.linalg.eigvals(np.diag(bad))",
    "asserted": BAD + "assert np.isfinite(bad).all()",
    "tested for Inf only": BAD + "print(bad, np.isinf(bad).any())",
    "an Inf tested for NaN only": "y = 1 / x  # origin\nprint(y, np.isnan(y).any())",
    "under errstate": "with np.errstate(all='ignore'):\n    y = x / x  # origin\nprint(y)",
    "beside a gap": "y = gaps * 2\ny = y / x.clip(0) * (gaps != 4)  # origin\nprint(y[2:])",
    "behind a gap in a sum": "y = np.sqrt(x[::-1])  # origin\nprint((y + gaps).sum())",
    "in place": "y = x.copy()\ny /= x  # origin\nprint(y)",
    "in a slice": "y = np.ones((2, 4))\ny[1] /= x  # origin\nprint(y.T)",
    "through out": "y = np.ones(4)\nnp.sqrt(x, out=y)  # origin\nprint(y)",
    "through a list": BAD + "kept = []\nfor value in bad:\n    kept.append(2 * value)\nprint(np.array(kept).max())",
    "through an assignment": BAD + "y = np.zeros((3, 4))\ny[1, ::-1] = bad\nprint(y[:, 2])",
    "the one that is kept": "a = np.log(x - 1)\nb = np.sqrt(x)  # origin\nprint(np.concatenate([a, b])[4:])",
    "an Inf that turns into NaN": "big = np.exp(x * 100)  # origin\nprint(big / big)",
    "a misused mask": "mask = np.where(x > 0, 0, -np.inf)\ny = mask * (x > 0)  # origin\nprint(y)",
    "a cast": "y = (x * 1e5).astype(np.float16)  # origin\nnp.save('a', y)",
    "an empty mean": "y = x[x > 10].mean()  # origin\nprint(y)",
    "a complex number": "y = (x + 0j) / x  # origin\nprint(abs(y))",
    "Python's floats": "y = 1e200\ny *= y  # origin\nprint(y - 1)",
    "in a callback": "def f(row):\n    return np.sqrt(row[0])  # origin\nprint(np.apply_along_axis(f, 1, x[:, None]))",
    "in a thread": """from concurrent.futures import ThreadPoolExecutor
def f(value):
    return np.sqrt(value)  # origin
with ThreadPoolExecutor(2) as pool:
    print(sum(pool.map(f, x)))""",
    "through a generator": BAD + "rows = [{'a': value} for value in bad]\nprint(sum(row['a'] for row in rows))",
    "through map": "def f(value):\n    return np.sqrt(value)  # origin\nprint(sum(map(f, x)))",
    "added at indices": BAD + "y = np.zeros(2)\nnp.add.at(y, [0, 0, 1, 1], bad)\nprint(y)",
    "sorted in place": BAD + "bad.sort()\nprint(bad[-1])",
    "joined": BAD + "text = ', '.join(map(str, bad))",
    "in rows": BAD + "import csv\ncsv.writer(open('a', 'w')).writerows(zip(range(4), bad))",
    "in a dataclass": BAD + "import dataclasses\nprint(dataclasses.make_dataclass('Result', ['score'])(bad[1]))",
    "where it is computed": "y = np.divide(x, x, out=np.full(4, np.nan), where=x >= 0)  # origin\nprint(y)",
    "a single log of zero": "y = np.log(x[2])  # origin\nprint(y)",
}
HEALTHY = {
    "gaps": "print(gaps * 2, gaps.mean()); np.save('a', gaps - x)",
    "gaps from a file": "np.save('a', gaps); y = np.load('a.npy'); print(np.sqrt(y).sum())",
    "gaps that are assigned": "y = x * 2; y[y < 0] = np.nan; print(np.sqrt(y))",
    "discarded by where": "print(np.where(x > 0, np.log(x), 0))",
    "overwritten": "y = np.sqrt(x); y[x < 0] = 0; print(y)",
    "overwritten by a gap": "y = np.sqrt(x); y[x < 0] = np.nan; print(y)",
    "replaced by a gap": "print(np.where(x > 0, np.log(x), np.nan))",
    "sliced away": "y = np.sqrt(x); print(y[2:], y[x >= 0], y[0])",
    "reduced apart": "y = np.sqrt(x.reshape(2, 2)); print(y.sum(axis=1)[1])",
    "tested later": "y = np.sqrt(x); print(y); np.isnan(y)",
    "tested by comparison": "y = np.sqrt(x)[1]; print(y, y != y)",
    "tested by math": "y = np.sqrt(x)[1]; print(y, math.isnan(y))",
    "skipped by nanmean": "y = np.sqrt(x); print(y, np.nanmean(y))",
    "masked": "print(np.ma.masked_invalid(1 / x), np.ma.sqrt(x), np.ma.array(x, mask=x == 0) / x)",
    "a mask": "y = np.where(x > 0, x, -np.inf); y = np.exp(y - y.max()); print(y / y.sum())",
    "a best so far": "best = float('inf'); print(best); best = min(best, x.sum()); print(best, -np.inf, math.inf * 2)",
    "gaps through a generator": "np.sqrt(x); print(sum(2 * value for value in gaps))",
    "gaps sorted in place": "gaps.sort(); print(gaps)",
    "where it is not computed": "print(np.divide(1, x, out=np.full(4, np.nan), where=x > 0))",
    "never used": "y = np.sqrt(x) + 1",
    "unread memory": "y = np.full(4, np.nan); del y; y = np.empty(4); y[:] = x; print(y * 2)",
}


@pytest.mark.parametrize("text", FAULTS.values(), ids=FAULTS)
def test_a_fault(text):
    assert_fails_at_its_origin(HEAD + text)


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_program(text):
    assert in_a_block(HEAD + "x * 1\n" + text)["findings"] == []


def test_the_operation_and_its_operands():
    origin = assert_fails_at_its_origin(HEAD + "y = 6 / x.reshape(2, 2)  # origin\nprint(y)")
    assert (origin["op"], origin["call"], origin["bad"]) == ("divide", "divide(6, 0.0) at [1, 0]", 1)


def test_a_log_of_zero_in_an_array_is_a_warning():
    report = in_a_block(HEAD + "np.save('a', np.log(abs(x)))")
    assert report["status"] == "ok" and [each["severity"] for each in report["findings"]] == ["warning"]


def test_an_accepted_origin():
    text = HEAD + "print(np.sqrt(x))\nprint(1 / x)"
    assert in_a_block(text, allow=["program.py:4"])["status"] == "failed"
    assert in_a_block(text, allow=["program.py:4", "*.py:5"])["status"] == "ok"


def test_code_from_before_the_block_is_not_passed():
    with pytest.raises(tensorcheck.TensorcheckError, match="compiled before the trace began"), tensorcheck.trace():
        np.ones(3) * 2


def test_memory_does_not_grow():
    text = """
import sys
y, held = np.sqrt(x), []
for step in range(5000):
    number = y[1]
    held += [sys.getallocatedblocks()] * (step % 100 == 0)
np.save("held", held)"""
    in_a_block(HEAD + text)
    assert np.ptp(np.load("held.npy")) < 10_000  # Each number that is kept takes five blocks.


def test_a_value_that_cannot_be_followed_is_an_error_and_no_crash():
    text = """
class Secret(np.ndarray):
    mask = property(lambda self: 1 / 0)
y = np.sqrt(x.view(Secret))
open("went on", "w").close()"""
    with pytest.raises(tensorcheck.TensorcheckError, match=r"could not follow the values at program.py:7"):
        in_a_block(HEAD + text)
    assert Path("went on").exists()
