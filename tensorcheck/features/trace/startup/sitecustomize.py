"""Starts the tracer in a new Python, and leaves its environment and path as they would have been.

It may run in any version of Python, and in one that has no tensorcheck.
"""

import atexit
import importlib.util
import os
import sys
from contextlib import suppress

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_FOLDER = os.environ.pop("TENSORCHECK_JOURNALS", "")


def _hide() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    _, had_own, own = os.environ.pop("PYTHONPATH", "").partition(_HERE + os.pathsep)
    if had_own:
        os.environ["PYTHONPATH"] = own


def _load_the_real_one() -> None:
    ours = sys.modules.pop(__name__)
    with suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


def _start_tracer() -> None:
    spec = importlib.util.spec_from_file_location("tensorcheck", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    sys.modules["tensorcheck"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("tensorcheck.features.trace.script").start(_FOLDER)


def _say_if_it_computed() -> None:
    if {"numpy", "torch", "jax"} & set(sys.modules):
        with suppress(OSError), open(os.path.join(_FOLDER, "untraced"), "w"):
            pass


_hide()
_load_the_real_one()
try:
    _start_tracer()
except Exception:
    atexit.register(_say_if_it_computed)
