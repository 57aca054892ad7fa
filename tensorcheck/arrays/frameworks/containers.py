"""Takes nested containers apart, and puts them together again around other values."""

import copy
import dataclasses
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from numbers import Number
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorcheck.arrays.frameworks.arrays import as_array, comes_from, is_masked, is_torch
from tensorcheck.arrays.frameworks.sparse import is_sparse
from tensorcheck.core import limits
from tensorcheck.core.dtypes import Array, from_numpy
from tensorcheck.core.errors import UsageError
from tensorcheck.core.tensor import Role

# Which tensors of a model are included. "saved" is what it would save. "state" adds its other buffers and its
# optimizer. "everything" also adds its gradients, and the tensors in its plain attributes.
Scope = Literal["saved", "state", "everything"]
_MAX_ATTRIBUTE_DEPTH = 4  # A module's attributes are searched only this many lists deep, since one may hold itself.


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    path: tuple[Any, ...]
    value: Any
    has_key: bool = False  # Whether the last item of the path is a key or a name, rather than an index in a list.
    role: Role | None = None  # Set if the container says what the value is, such as optimizer state.
    owner: Any = None  # The container that holds it.

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class _Members(NamedTuple):
    """The direct contents of one container, and how to build the same container around other values."""

    keys: Sequence[Any] | None  # None for a list.
    values: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    roles: Mapping[Any, Role] = {}  # By key.


class Branch(NamedTuple):
    children: Sequence["Leaf | Branch"]
    rebuild: Callable[[list[Any]], Any]


Tree = Leaf | Branch


def take_apart(
    value: Any,
    *,
    by_columns: Callable[[tuple[Any, ...]], bool] = lambda path: False,
    scope: Scope = "state",
    is_list: bool = False,
    whole: Callable[[Any], bool] = lambda value: False,
) -> Tree:
    """The tree of containers in `value`, whose leaves are its arrays and other values.

    `by_columns` says whether the data frame at a path is split into columns, and `scope` which tensors of a model are
    included. With `is_list`, an outermost list of numbers is taken apart rather than seen as one array. Any value for
    which `whole` holds stays a leaf.
    """

    def visit(path: tuple[Any, ...], value: Any, has_key: bool, ancestors: tuple[Any, ...], role: Role | None) -> Tree:
        if whole(value):
            return Leaf(path, value, has_key, role)
        if any(value is each for each in ancestors):  # The container holds itself.
            return Branch([], lambda _: value)
        if len(ancestors) > limits.NESTING:
            raise UsageError(f"the containers nest more than {limits.NESTING} deep")
        is_empty_root = not path and type(value) in (list, tuple) and not value
        is_array = (_is_nested_numbers(value) or is_empty_root) and (bool(path) or not is_list)
        if is_table(value):
            members = _table_members(value) if by_columns(path) else None
        else:
            members = None if is_array else _members(value, scope)
        if members is None:
            return Leaf(path, value, has_key, role, ancestors[-1] if ancestors else None)
        keys = range(len(members.values)) if members.keys is None else members.keys
        children = [
            visit((*path, key), item, members.keys is not None, (*ancestors, value), members.roles.get(key, role))
            for key, item in zip(keys, members.values, strict=True)
        ]
        return Branch(children, members.rebuild)

    # Only an outermost iterator is read. Reading one inside a container would leave it empty for its owner.
    return visit((), list(value) if isinstance(value, Iterator) else value, False, (), None)


def leaves(tree: Tree) -> list[Leaf]:
    return [tree] if isinstance(tree, Leaf) else [leaf for child in tree.children for leaf in leaves(child)]


def put_together(tree: Tree, values: Mapping[Leaf, Any]) -> Any:
    """The containers of `tree`, with new values for the leaves that are in `values`."""
    if isinstance(tree, Leaf):
        return values.get(tree, tree.value)
    return tree.rebuild([put_together(child, values) for child in tree.children])


def is_table(value: Any) -> bool:
    if comes_from(value, "datasets"):
        return hasattr(value, "data") and not isinstance(value, Mapping)
    return comes_from(value, "pandas", "polars", "pyarrow") and hasattr(type(value), "columns")


def _table_members(table: Any) -> _Members:
    if comes_from(table, "datasets"):
        table = table.with_format("arrow")[:]
    if comes_from(table, "polars"):
        table = table.lazy().collect()
    if comes_from(table, "pandas"):
        return _named_members(table.items())
    return _named_members(
        zip(table.column_names, table.columns, strict=True) if comes_from(table, "pyarrow") else table.to_dict().items()
    )


def stacked(value: Any) -> Array | None:
    """A list of dense arrays of one shape, stacked into one array. None for anything else."""
    if type(value) not in (list, tuple) or not value:
        return None
    if not all(type(item) in (list, tuple) or hasattr(item, "__array__") or isinstance(item, Number) for item in value):
        return None
    if any(is_masked(item) or is_sparse(item) for item in value):
        return None
    try:
        array = np.asarray([stacked(item) if type(item) in (list, tuple) else as_array(item) for item in value])
    except ValueError:
        return None
    return array if from_numpy(array.dtype) else None


def _is_nested_numbers(value: Any) -> bool:
    """Whether it is nested lists of numbers that make one array."""
    if not _is_sequence(value) or not value:
        return False
    if not all(map(_is_sequence, value)):
        return all(isinstance(item, int | float | complex | np.number | np.bool_) for item in value)
    try:
        return all(map(_is_nested_numbers, value)) and np.asarray(value).dtype.kind in "biufc"
    except (ValueError, RecursionError):
        return False


def _is_sequence(value: Any) -> bool:
    is_buffer = isinstance(value, str | bytes | bytearray | memoryview | range) or hasattr(value, "typecode")
    return isinstance(value, Sequence) and not is_buffer


def _members(value: Any, scope: Scope) -> _Members | None:
    """The members of a container, or None if the value is a leaf."""
    if is_torch(value) or is_sparse(value) or isinstance(value, type):
        return None
    if isinstance(value, np.ndarray):
        return _object_array_members(value) if value.dtype.kind == "O" and not is_masked(value) else None
    if isinstance(value, Mapping):
        return _Members(
            list(value), list(value.values()), lambda items: _rebuild_mapping(value, items), _roles_in(value)
        )
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _Members(value._fields, value, value._make)  # type: ignore[attr-defined]
    if _is_sequence(value) or isinstance(value, Set | ValuesView) or type(value).__name__ == "ParameterList":
        return _list_members(list(value), tuple if isinstance(value, tuple) else list)
    return _object_members(value, scope)


def _object_members(value: Any, scope: Scope) -> _Members | None:
    """The members of a model, an optimizer, a dataclass or the like. None for an array, or an object we do not know."""
    if comes_from(value, "torch") and hasattr(value, "named_buffers"):
        return _torch_module_members(value, scope)
    if comes_from(value, "netCDF4") and hasattr(type(value), "createGroup"):
        return _named_members([*value.variables.items(), *value.groups.items()])
    if comes_from(value, "zarr"):
        return _named_members(sorted(value.members(), key=itemgetter(0))) if hasattr(value, "members") else None
    if comes_from(value, "keras") and hasattr(value, "variables"):
        return _keras_members(value, scope)
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _attribute_members(value, list(dict.fromkeys([*fields, *getattr(value, "__dict__", ())])))
    if isinstance(value, SimpleNamespace) or comes_from(value, "argparse"):
        return _attribute_members(value, list(vars(value)))
    if comes_from(value, "torch") and hasattr(value, "state_dict"):  # An optimizer, a scheduler or a scaler.
        state = value.state_dict()
        # A Python Inf is left out, since a scheduler's best loss starts as one.
        kept = [(key, item) for key, item in state.items() if type(item) is not float or not math.isinf(item)]
        return _named_members(kept, _roles_in(state))
    return None if hasattr(value, "__array__") else _pytree_members(value)


def _keras_members(model: Any, scope: Scope) -> _Members:
    variables = model.weights if scope == "saved" and hasattr(model, "weights") else model.variables
    optimizer_state = () if scope == "saved" else getattr(getattr(model, "optimizer", None), "variables", ())
    slots = [(f"optimizer/{each.name}", each) for each in optimizer_state]
    roles: dict[str, Role] = {name: "optimizer" if len(each.shape) else "counter" for name, each in slots}
    return _named_members([*((getattr(each, "path", each.name), each) for each in variables), *slots], roles)


def _roles_in(mapping: Mapping[Any, Any]) -> dict[str, Role]:
    """Marks "state" as optimizer state if the mapping has the two keys of a PyTorch optimizer's state_dict."""
    return {"state": "optimizer"} if "state" in mapping and "param_groups" in mapping else {}


def _torch_module_members(module: Any, scope: Scope) -> _Members:
    members = dict(module.state_dict(keep_vars=True))
    if scope != "saved":
        members |= dict(module.named_buffers())
    if scope != "everything":
        return _named_members(members.items())
    parameters = module.named_parameters()
    gradients = {f"{name}.grad": each.grad for name, each in parameters if each.is_leaf and each.grad is not None}
    known = {id(each) for each in members.values()}
    attributes = {
        name: tensor
        for prefix, inner in module.named_modules()
        for key, value in vars(inner).items()
        for name, tensor in _tensors_within(f"{prefix}.{key}".lstrip("."), value)
        if id(tensor) not in known and name not in members and key not in ("_parameters", "_buffers")
    }
    roles: dict[str, Role] = {**dict.fromkeys(gradients, "gradient"), **dict.fromkeys(attributes, "constant")}
    return _named_members((members | gradients | attributes).items(), roles)


def _tensors_within(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors in a module's attribute, which may be one tensor or a cache of them in lists and dicts."""
    if is_torch(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "fc"):
        yield name, value
    elif isinstance(value, dict | list | tuple) and depth < _MAX_ATTRIBUTE_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_within(f"{name}.{key}", item, depth + 1)


def _named_members(pairs: Iterable[tuple[Any, Any]], roles: Mapping[Any, Role] | None = None) -> _Members:
    """Members that are rebuilt as a dict. A repeated name gets its position appended."""
    named: dict[Any, Any] = {}
    for position, (key, item) in enumerate(pairs):
        named[f"{key}.{position}" if key in named else key] = item
    return _Members(list(named), list(named.values()), lambda items: dict(zip(named, items, strict=True)), roles or {})


def _list_members(items: list[Any], make_container: Callable[[Any], Any]) -> _Members:
    """The members of a list. Pairs of a name and a value, as from `named_parameters()`, are keyed by their names."""
    if items and all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in items):
        keys = [key for key, _ in items]
        return _Members(keys, [item for _, item in items], lambda new: make_container(zip(keys, new, strict=True)))
    return _Members(None, items, make_container)


def _object_array_members(array: Any) -> _Members | None:
    """The items of a NumPy array of objects, if any of them is an array or a container."""
    if not any(hasattr(item, "shape") or isinstance(item, Mapping | list | tuple) for item in array.flat):
        return None
    return _Members(None, list(array.flat), lambda items: np.fromiter(items, object, len(items)).reshape(array.shape))


def _rebuild_mapping(mapping: Mapping[Any, Any], items: list[Any]) -> Any:
    plain = dict(zip(mapping, items, strict=True))
    if isinstance(mapping, defaultdict):
        return defaultdict(mapping.default_factory, plain)
    try:
        rebuilt = type(mapping)(plain) if isinstance(mapping, dict) else plain
    except TypeError:  # The subclass has a constructor with other arguments.
        return plain
    return rebuilt if list(rebuilt) == list(plain) else plain


def _attribute_members(value: Any, names: list[str]) -> _Members:
    def rebuild(items: list[Any]) -> Any:
        rebuilt = copy.copy(value)
        for name, item in zip(names, items, strict=True):
            object.__setattr__(rebuilt, name, item)  # A frozen dataclass refuses a plain setattr.
        return rebuilt

    return _Members(names, [getattr(value, name) for name in names], rebuild)


def _pytree_members(value: Any) -> _Members | None:
    """The direct children of an object whose class is registered with JAX as a pytree."""
    if (jax := sys.modules.get("jax")) is None or value is None:
        return None
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda item: item is not value)
    if jax.tree_util.treedef_is_leaf(structure):
        return None
    keys = [jax.tree_util.keystr(path).strip(".[]'") for path, _ in pairs]
    return _Members(keys, [item for _, item in pairs], structure.unflatten)


def is_torch_object(value: Any) -> bool:
    return comes_from(value, "torch") and not isinstance(value, Sequence)


def is_several_tensors(value: Any) -> bool:
    """Whether a value stands for several tensors, as a tuple or a list with arrays does. A list of numbers is one."""
    if isinstance(value, list):
        trees = (take_apart(item, whole=is_torch_object) for item in value)
        return any(hasattr(leaf.value, "shape") for tree in trees for leaf in leaves(tree))
    return isinstance(value, tuple)
