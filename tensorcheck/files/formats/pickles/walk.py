"""Walks a pickle's graph of stand-ins, and names everything in it by the keys that lead there."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorcheck.core import limits, words
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.tensor import ReadOptions, Role, SparseIndex, Tensor, TensorFile
from tensorcheck.files.formats.common import MAX_KEY_CHARS
from tensorcheck.files.formats.common.numbers import HISTORY_SUFFIXES, METRIC_SUFFIXES, PythonNumbers
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.pickles.machine import Object, Persistent
from tensorcheck.files.storage import Region

Children = list[tuple[Any, Any]]  # Keys with their values. With the key None, a value takes its parent's name.

_CONTAINERS = (Object, list, tuple, Persistent, Region, bytes)  # The types that may hold numbers.
_NUMBERS = (float, int, bool)
_TRANSPARENT_KEYS = ("_modules", "_parameters", "_buffers")  # Without these, a module's names are its state_dict's.
_MAX_REVISITED_CHILDREN = 4  # A tensor's wrapper has no more parts, and is walked again under each of its names.
_OPTIMIZER_KEYS_SEARCHED = 16  # An optimizer's state_dict is small, so only a dict's first keys are looked at.
_MAX_PARAMETER_GROUPS = 10_000  # Later groups are still scanned, but `timeline` does not learn their parameters.
_MAX_KEY_PARTS = 16  # A tuple that is a key gives only this many items to a name.


class Sparse(NamedTuple):
    shape: tuple[int, ...]  # Of the dense tensor.
    may_repeat: bool  # Whether an index may occur more than once.


class Tagged(NamedTuple):
    """A child's value, with what its parent knows about it. The fields are those of Node."""

    value: Any
    role: Role | None = None
    sparse: Sparse | None = None
    is_attribute: bool = False
    is_state: bool = False


_UNTAGGED = Tagged(None)


class Node(NamedTuple):
    name: str
    value: Any
    order: tuple[int, ...] = ()  # Its position within each ancestor, which sorts nodes as they are in the file.
    role: Role | None = None
    sparse: Sparse | None = None  # If it is the values of a sparse tensor.
    ends_history: bool = False  # Whether it is the last item of a list such as `losses`.
    is_attribute: bool = False  # Whether an object holds it directly, as an attribute or a constructor's argument.
    is_state: bool = False  # Whether it is the dict or tuple of an object's attributes.


# Reads a node of a kind that it knows and returns the children to walk next. For any other node it returns None.
Reader = Callable[["Walk", Node], Children | None]


class Walk:
    def __init__(self, file: TensorFile, options: ReadOptions, readers: list[Reader]) -> None:
        self.file, self.options, self.readers = file, options, readers
        self._found: list[tuple[Node, Tensor]] = []
        self._numbers = PythonNumbers(file, options)
        self.identity = len(file.tensors)  # Tells this pickle from others in the file, whose ids it may reuse.

    def name_of(self, node: Node) -> str:
        return node.name or self.file.stem

    def is_wrapped(self, node: Node) -> bool:
        """Whether a node lies inside an instance of a tensor subclass."""
        name = self.name_of(node)
        while self.file.subclasses and name and name not in self.file.subclasses:
            name = name.rpartition(".")[0]
        return name in self.file.subclasses or self.file.stem in self.file.subclasses

    def add(self, node: Node, tensor: Tensor) -> None:
        by_name = role_of(tensor.name, tensor.shape, tensor.dtype)
        is_step = node.role == "optimizer" and (by_name == "counter" or tensor.name.endswith(".step"))
        tensor.role = "counter" if is_step else node.role or by_name
        if node.sparse:
            tensor.encoding = f"sparse, of shape {words.shape(node.sparse.shape)}"
        self._found.append((node, tensor))

    def add_number(self, node: Node, value: complex) -> None:
        self._numbers.add(self.name_of(node), value, ends_history=node.ends_history, is_attribute=node.is_attribute)

    def run(self, name: str, root: Any) -> list[Tensor]:
        """Adds the tensors below `root` to the file, and returns them.

        The walk is breadth first, so that a container that is reached in several ways gets its shortest name.
        """
        pending, entered = deque([Node(name, root)]), set()
        while pending:
            node = pending.popleft()
            limits.check("the depth of nesting", len(node.order), limits.NESTING)
            if type(node.value) in _NUMBERS:
                self.add_number(node, node.value)
                continue
            children = self._read(node)
            may_revisit = children is not None and len(children) <= _MAX_REVISITED_CHILDREN
            if may_revisit or id(node.value) not in entered:
                entered.add(id(node.value))
                pending.extend(self._nodes(node, _children(node.value) if children is None else children))
                limits.check("the number of tensors", len(self._found), limits.TENSORS)
                limits.check("the number of values", len(pending), limits.PICKLE_OPCODES)
        tensors = [tensor for _, tensor in sorted(self._found, key=lambda found: found[0].order)]
        self.file.tensors += tensors
        indices = {tensor.name: tensor for tensor in tensors if tensor.role == "index"}
        for values in (tensor for node, tensor in self._found if node.sparse and node.sparse.may_repeat):
            if found := indices.get(f"{values.name}.indices") or indices.get("indices"):
                values.sparse_index = SparseIndex([found])
        return tensors

    def _read(self, node: Node) -> Children | None:
        """Offers a node to each reader. Returns the children from the one that knows it, or None."""
        try:
            for reader in self.readers:
                if (children := reader(self, node)) is not None:
                    return children
            return None
        except ReadError as error:
            self.file.fail(self.name_of(node), str(error))
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            self.file.fail(self.name_of(node), f"corrupt: the pickled description is malformed ({cause_of(error)})")
        return []

    def _nodes(self, parent: Node, children: Children) -> Iterator[Node]:
        """Yields the children that are worth a visit: containers, metrics, and floats that are NaN or Inf."""
        is_optimizer = self._record_optimizer(parent, children)
        is_history = type(parent.value) is list and parent.name.endswith(HISTORY_SUFFIXES)
        for position, (key, child) in enumerate(children):
            tag, value = (child, child.value) if type(child) is Tagged else (_UNTAGGED, child)
            ends_history = is_history and key == len(children) - 1
            is_notable = type(value) is float and (ends_history or _is_notable(key, value))
            if type(value) in _CONTAINERS or is_notable or (self._numbers.keeps_all and type(value) in _NUMBERS):
                role = tag.role or ("optimizer" if is_optimizer and key == "state" else parent.role)
                name, order = _child_name(parent.name, key, position), (*parent.order, position)
                is_attribute, is_state = tag.is_attribute or parent.is_state, tag.is_state or _is_slots(parent, value)
                yield Node(name, value, order, role, tag.sparse, ends_history, is_attribute, is_state)

    def _record_optimizer(self, parent: Node, children: Children) -> bool:
        """Whether `parent` is a PyTorch optimizer's state_dict. If so, its parameter groups are recorded."""
        entries = {key: value for key, value in children[:_OPTIMIZER_KEYS_SEARCHED] if type(key) is str}
        is_optimizer = "state" in entries and "param_groups" in entries
        if is_optimizer and type(groups := entries["param_groups"]) is list:
            prefix = f"{parent.name}." if parent.name else ""
            self.file.optimizers[prefix] = [_parameter_group(group) for group in groups[:_MAX_PARAMETER_GROUPS]]
        return is_optimizer


def _is_notable(key: Any, number: float) -> bool:
    return not math.isfinite(number) or (type(key) is str and key.endswith(METRIC_SUFFIXES))


def _is_slots(parent: Node, value: Any) -> bool:
    """Whether `value` is one of the two dicts in which a class with `__slots__` pickles its attributes."""
    return parent.is_state and type(parent.value) is tuple and type(value) is Object and value.constructor is None


def _parameter_group(group: Any) -> dict[int, str | None]:
    """Returns the numbers of a group's parameters, each with its name if the optimizer saved names."""
    numbers, names = (group.get(key) if type(group) is Object else None for key in ("params", "param_names"))
    if type(numbers) is not list or not all(type(number) is int for number in numbers):
        return {}
    has_names = type(names) is list and len(names) == len(numbers) and all(type(name) is str for name in names)
    return dict(zip(numbers, names, strict=True)) if names and has_names else dict.fromkeys(numbers)


def _child_name(parent: str, key: Any, position: int) -> str:
    """Joins a key to its parent's name. A key that is not made of plain values is replaced by its position."""
    if key is None or (type(key) is str and key in _TRANSPARENT_KEYS):
        return parent
    parts = key if type(key) is tuple else (key,)
    is_plain = all(type(part) in (str, int, float, bool) for part in parts)
    label = ",".join(str(part)[:MAX_KEY_CHARS] for part in parts[:_MAX_KEY_PARTS]) if is_plain else str(position)
    return f"{parent}.{label}" if parent and label else parent or label


def _children(value: Any) -> Children:
    """Returns all that a container or an unknown object holds."""
    if type(value) in (list, tuple):
        return list(enumerate(value))
    if type(value) is not Object:
        return []
    arguments = value.arguments if type(value.arguments) is tuple else (value.arguments,)
    # Python 2 gave an OrderedDict its pairs as an argument.
    if value.kind == "collections.OrderedDict" and arguments and type(arguments[0]) is list:
        pairs = [(pair[0], pair[1]) for pair in arguments[0] if type(pair) in (list, tuple) and len(pair) == 2]
        return [*pairs, *value.pairs, (None, value.state)]
    keys = [(f"key{position}", key) for position, key in enumerate(value.entries[::2]) if type(key) is Object]
    given: Children = [(None, arguments[0])] if len(arguments) == 1 else list(enumerate(arguments))
    if not value.kind.endswith(("builtins.complex", "__builtin__.complex")):  # Its parts are plain numbers.
        given = [(key, Tagged(argument, is_attribute=True)) for key, argument in given]
    state = Tagged(value.state, is_attribute=True, is_state=True)
    pickled_class = [("class", value.constructor)] if type(value.constructor) is Object else []  # As by cloudpickle.
    return [*value.pairs, *enumerate(value.items), (None, state), *given, *keys, *pickled_class]
