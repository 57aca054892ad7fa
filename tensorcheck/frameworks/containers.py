"""Takes nested containers apart, and puts them together again around other values."""

import copy
import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import limits
from tensorcheck.core.dtypes import from_numpy
from tensorcheck.core.errors import UsageError
from tensorcheck.frameworks.arrays import comes_from, is_masked, is_torch
from tensorcheck.frameworks.sparse import is_sparse


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    path: tuple[Any, ...]
    value: Any
    # An array under several keys is tied, and counts once. Each time that a list repeats it, it counts again.
    repeat: int = 0

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class _Members(NamedTuple):
    keys: Sequence[Any] | None  # None for those of a list.
    values: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


class Branch(NamedTuple):
    children: Sequence["Leaf | Branch"]
    rebuild: Callable[[list[Any]], Any]


Tree = Leaf | Branch


def take_apart(value: Any, *, tables: bool = False, is_list: bool = False) -> Tree:
    """With `tables`, a DataFrame is its columns. With `is_list`, a list of numbers is not one array."""
    listed: defaultdict[int, Iterator[int]] = defaultdict(count)

    def visit(path: tuple[Any, ...], value: Any, has_key: bool, ancestors: tuple[int, ...]) -> Tree:
        if id(value) in ancestors:  # It is being taken apart already.
            return Branch([], lambda _: value)
        if len(ancestors) > limits.NESTING:
            raise UsageError(f"the containers nest more than {limits.NESTING} deep")
        is_array = _is_plain(value) and not (is_list and not ancestors)
        if is_array or (members := _members(value, tables)) is None:
            return Leaf(path, value, 0 if has_key else next(listed[id(value)]))
        keys, children = range(len(members.values)) if members.keys is None else members.keys, []
        for key, item in zip(keys, members.values, strict=True):
            children.append(visit((*path, key), item, members.keys is not None, (*ancestors, id(value))))
        return Branch(children, members.rebuild)

    # An iterator further in is left alone, since reading it would use it up.
    return visit((), list(value) if isinstance(value, Iterator) else value, False, ())


def leaves(tree: Tree) -> list[Leaf]:
    return [tree] if isinstance(tree, Leaf) else [leaf for child in tree.children for leaf in leaves(child)]


def put_together(tree: Tree, values: Mapping[Leaf, Any]) -> Any:
    if isinstance(tree, Leaf):
        return values.get(tree, tree.value)
    return tree.rebuild([put_together(child, values) for child in tree.children])


def is_table(value: Any) -> bool:
    return comes_from(value, "pandas", "polars") and hasattr(value, "columns")


def is_stack(value: Any) -> bool:
    """Whether it is a list of dense arrays of one shape, which NumPy takes as one array."""
    if type(value) not in (list, tuple) or not value:
        return False
    found = [leaf.value for leaf in leaves(take_apart(value))]
    if any(is_masked(item) or is_sparse(item) for item in found):
        return False
    try:
        return from_numpy(np.asarray(value).dtype) is not None
    except (TypeError, ValueError, RuntimeError):
        return False


def _is_plain(value: Any) -> bool:
    """Whether it is nested lists of numbers that make one array."""
    if type(value) not in (list, tuple) or not value:
        return False
    if not all(type(item) in (list, tuple) for item in value):
        return all(isinstance(item, int | float | complex | np.number | np.bool_) for item in value)
    try:
        return all(map(_is_plain, value)) and np.asarray(value).dtype.kind in "biufc"
    except (ValueError, RecursionError):
        return False


def _members(value: Any, tables: bool) -> _Members | None:
    if is_torch(value) or is_sparse(value) or isinstance(value, type):
        return None
    if isinstance(value, np.ndarray):
        return _objects(value) if value.dtype.kind == "O" and not is_masked(value) else None
    if is_table(value):
        return (
            _named(list(value.items()) if hasattr(value, "items") else list(value.to_dict().items()))
            if tables
            else None
        )
    if isinstance(value, Mapping):
        return _Members(list(value), list(value.values()), lambda items: _with_items(value, items))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _Members(value._fields, value, value._make)  # type: ignore[attr-defined]
    if isinstance(value, list | tuple | deque | set | frozenset | MappingView):
        return _listed(list(value), tuple if isinstance(value, tuple) else list)  # type: ignore[arg-type]
    if comes_from(value, "torch") and hasattr(value, "named_buffers"):  # A state_dict leaves some buffers out.
        return _named(list(({**value.state_dict(keep_vars=True), **dict(value.named_buffers())}).items()))
    if comes_from(value, "keras") and hasattr(value, "variables"):
        return _named([(getattr(variable, "path", variable.name), variable) for variable in value.variables])
    if dataclasses.is_dataclass(value):
        return _attributes(value, [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)])
    if isinstance(value, SimpleNamespace) or comes_from(value, "argparse"):
        return _attributes(value, list(vars(value)))
    if callable(getattr(type(value), "state_dict", None)):  # An optimizer, a scheduler or a scaler.
        return _members(value.state_dict(), tables)
    return None if hasattr(value, "__array__") else _pytree(value)


def _named(pairs: Sequence[tuple[Any, Any]]) -> _Members:
    keys = [key for key, _ in pairs]
    return _Members(keys, [item for _, item in pairs], lambda items: dict(zip(keys, items, strict=True)))


def _listed(items: list[Any], kind: Callable[[Any], Any]) -> _Members:
    """Pairs such as those of `named_parameters()` go by their names."""
    if items and all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in items):
        keys = [key for key, _ in items]
        return _Members(keys, [item for _, item in items], lambda new: kind(zip(keys, new, strict=True)))
    return _Members(None, items, kind)


def _objects(array: Any) -> _Members | None:
    if not any(hasattr(item, "shape") or isinstance(item, Mapping | list | tuple) for item in array.flat):
        return None

    def rebuild(items: list[Any]) -> Any:
        return np.fromiter(items, object, len(items)).reshape(array.shape)

    return _Members(None, list(array.flat), rebuild)


def _with_items(mapping: Mapping[Any, Any], items: list[Any]) -> Any:
    rebuilt = copy.copy(mapping) if isinstance(mapping, dict) else {}
    for key, item in zip(mapping, items, strict=True):
        rebuilt[key] = item
    return rebuilt


def _attributes(value: Any, names: list[str]) -> _Members:
    def rebuild(items: list[Any]) -> Any:
        rebuilt = copy.copy(value)
        for name, item in zip(names, items, strict=True):
            object.__setattr__(rebuilt, name, item)  # It may be frozen.
        return rebuilt

    return _Members(names, [getattr(value, name) for name in names], rebuild)


def _pytree(value: Any) -> _Members | None:
    """One level of a class that is registered with JAX."""
    if (jax := sys.modules.get("jax")) is None or value is None:
        return None
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda item: item is not value)
    if jax.tree_util.treedef_is_leaf(structure):
        return None
    keys = [jax.tree_util.keystr(path).strip(".[]'") for path, _ in pairs]
    return _Members(keys, [item for _, item in pairs], structure.unflatten)
