"""Has Python load the user's modules with hooks, and all others as it always does."""

import gc
import runpy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from tensorcheck.tracing.numpy.hooks import has_hooks
from tensorcheck.tracing.numpy.rewrite import compile_with_hooks
from tensorcheck.tracing.patches import wrapped
from tensorcheck.tracing.sites import is_users


@contextmanager
def loading_with_hooks() -> Iterator[None]:
    with wrapped(SourceFileLoader, "get_code", _import), wrapped(runpy, "_get_code_from_file", _run_path):
        yield


def without_hooks(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls something that reads the bytecode of the user's functions, and would not understand the hooks."""
    rewritten = {
        each: each.__code__ for each in gc.get_objects() if type(each) is FunctionType and has_hooks(each.__code__)
    }
    files = {code.co_filename for code in rewritten.values()}
    modules = (compile(Path(file).read_bytes(), file, "exec", dont_inherit=True) for file in files)
    plain = {_identity(code): code for module in modules for code in _nested_in(module)}
    for each, code in rewritten.items():
        each.__code__ = plain.get(_identity(code), code)
    try:
        return function(*arguments, **keywords)
    finally:
        for each, code in rewritten.items():
            each.__code__ = code


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_in(constant)


def _identity(code: CodeType) -> Hashable:
    """Two lambdas on one line end in different columns."""
    end = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
    return code.co_filename, code.co_qualname, code.co_firstlineno, code.co_name == "<lambda>" and end


def _import(get_code: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> CodeType:
    path = loader.get_filename(name)
    return compile_with_hooks(loader.get_data(path), path) if is_users(path) else get_code(loader, name)


def _run_path(read: Callable[..., Any], *arguments: Any) -> Any:
    """A spawned process loads the main script so. Before Python 3.12, the code comes with its file's name."""
    found = read(*arguments)
    file = (found[0] if isinstance(found, tuple) else found).co_filename
    if not (file.endswith(".py") and is_users(file)):
        return found
    code = compile_with_hooks(Path(file).read_bytes(), file)
    return (code, *found[1:]) if isinstance(found, tuple) else code
