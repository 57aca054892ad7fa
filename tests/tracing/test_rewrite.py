"""Code with hooks does what it does without them."""

import ast
import contextlib
import io
import pickle
import traceback
from pathlib import Path

import pytest
from traced import in_a_block

import tensorcheck
from tensorcheck.tracing.numpy.rewrite import compile_with_hooks

ORDER = """
class Loud:
    def __getitem__(self, key): print("get", key); return 1.0
    def __setitem__(self, key, value): print("set", key, value)
    def __iadd__(self, other): print("iadd"); return self
    def __rmul__(self, other): return "rmul"
    def __del__(self): print("freed")
def said(value): print("evaluated", type(value).__name__); return value
said(Loud())[said(1):said(2), ..., None] += said(3)
said(Loud())[said(0)], (a, *rest) = b = said([1, (2, 3, 4)])
loud = Loud(); loud += 1; print(2 * loud, a, rest, b); del loud
print(sorted(name for name in globals() if not name.startswith("__")))
"""
SCOPES = """
import enum, inspect, sys, warnings, collections, dataclasses, typing
class Colour(enum.Enum):
    RED = 1 + 1
class Base:
    table = {}; table["a"] = 1; __hidden = 2
    def name(self): self.__hidden += 1; return self.__hidden
class Child(Base):
    def name(self): return super().name() * 2
@dataclasses.dataclass
class Point:
    x: typing.ClassVar[list[int]] = [0]
def f(a, d={}):
    d[a] = -a; d[a] **= 2
    return sorted(locals()), eval("a + 1"), inspect.currentframe().f_back.f_code.co_name
def generate(d):
    d[(yield 1)] += yield 2
    return d
g = generate({"k": 1}); next(g); g.send("k")
try: g.send(5)
except StopIteration as stop: print(stop.value)
match -1 + 2j:
    case -1 + 2j: print("matched")
with warnings.catch_warnings(record=True, action="always") as caught: warnings.warn("here")
print(list(Colour), Child().name(), f(3), f"{1 + 1=:>{2 * 2}}", [y := n * 2 for n in range(2)], y)
print(collections.namedtuple("T", "a").__module__, caught[0].lineno, Point.__annotations__, sys._getframe(0).f_lineno)
"""
RAISING = [
    "(1 +\n 2 / 0)",
    "[1][\n5]",
    "x = {}\nx['a'] += 1",
    "('a'\n  .upper()\n  .index('b'))",
    "len.missing(1)",
    "a, b = 1,",
]


def output_of(code):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            exec(code, {"__name__": "builtins"})
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            print(repr(error), [(each.name, each.lineno, each.end_lineno, each.end_colno) for each in frames])
    return out.getvalue()


@pytest.mark.parametrize("text", [ORDER, SCOPES, *RAISING])
def test_the_same_output_and_traceback(text):
    plain = output_of(compile(text, "program.py", "exec"))
    assert ("Error" in plain) == (text in RAISING)
    with contextlib.suppress(tensorcheck.TensorcheckError), tensorcheck.trace():
        traced = output_of(compile_with_hooks(text, "program.py"))
    assert traced == plain == output_of(compile_with_hooks(text, "program.py"))


def test_real_modules_compile():
    for module in ast, contextlib, pickle, traceback:
        names = {"__name__": "copy"}
        exec(compile_with_hooks(Path(module.__file__).read_bytes(), module.__file__), names)
        assert set(getattr(module, "__all__", ())) <= set(names)


def test_an_imported_module_is_traced_and_leaves_no_bytecode(monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    Path("own_solver.py").write_text("import numpy as np\ndef solve(x):\n    return np.sqrt(x)")
    origin = in_a_block("import own_solver\nprint(own_solver.solve(-1.0))")["origin"]
    assert (origin["file"], origin["line"]) == ("own_solver.py", 3) and not Path("__pycache__").exists()
