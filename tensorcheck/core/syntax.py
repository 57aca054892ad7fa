"""Parses the Python-like text of conditions and expressions. It is never given to `eval`."""

import ast
import operator
import warnings
from collections.abc import Callable
from typing import Any

from tensorcheck.core.errors import UsageError

MOST_CHARACTERS = 2000
MOST_DEPTH = 100
_LIBRARIES = ("np", "numpy", "torch", "F", "jnp", "jax", "tf", "math", "scipy")

COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def parse(text: str) -> ast.expr:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"the expression has {len(text):,} characters, over the limit of {MOST_CHARACTERS:,}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise UsageError(f"cannot parse '{text}': {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise UsageError(f"cannot parse '{text}'") from None
    level: list[ast.AST] = [tree]
    for _ in range(MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    raise UsageError(f"the expression nests more than {MOST_DEPTH} deep")


def parse_assertion(text: str) -> tuple[ast.expr, str]:
    """The test and the message of `test, "message"`, as in Python's assert."""
    match tree := parse(text):
        case ast.Tuple(elts=[test, ast.Constant(value=str(message))]):
            return test, message
        case ast.Tuple():
            raise UsageError(f"in '{text}', only a message in quotes may follow the comma")
    return tree, ""


def source_of(node: ast.AST, text: str) -> str:
    return ast.get_source_segment(text, node) or text


def unsupported(node: ast.AST, text: str) -> UsageError:
    hint = f". Write {instead}" if (instead := _instead(node, text)) else ""
    return UsageError(f"'{source_of(node, text)}' is not supported in an expression{hint}")


def _instead(node: ast.AST, text: str) -> str | None:
    match node:
        case ast.BinOp(left=left, op=ast.BitXor(), right=right):
            return f"a power as {source_of(left, text)} ** {source_of(right, text)}"
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=arguments, keywords=keywords):
            is_library = source_of(owner, text).partition(".")[0] in _LIBRARIES
            parts = [*([] if is_library else [owner]), *arguments, *keywords]
            return f"{name}({', '.join(source_of(part, text) for part in parts)})"
    return None
