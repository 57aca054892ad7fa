"""Collects the tensors of an ONNX or TensorFlow graph, and excuses an Inf that only serves as a mask or a bound."""

import cmath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.core import boxes, limits, words
from tensorcheck.core.dtypes import DType
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.files.formats.common.roles import PARAMETER_KEY

# These ops only compare or select values, so an Inf operand is harmless.
_SELECTING_OPS = re.compile(r"Where|Select(V2)?|Pad(V2)?|(Not)?Equal|(Greater|Less)(Or)?(Equal)?|NonMaxSuppression\w*")
_FILLING_OPS = ("Fill", "Expand", "ConstantOfShape")  # With -Inf, these ops make an additive mask.
# These ops pass the values of their first input (for Concat, of every input) on to their outputs.
_PASS_THROUGH_OPS = (
    *("Cast", "CastLike", "Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
    *("Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile", "Concat"),
)


class Use(NamedTuple):
    """One place where a graph uses a value."""

    op: str
    place: int | str  # An input's position, or an attribute's name.

    def is_harmless(self, literal: complex) -> bool:
        """Whether this use of a NaN or Inf constant is an ordinary idiom, such as a mask or an open bound."""
        if self in (UNUSED, FALLBACK):
            return True
        if cmath.isnan(literal) or literal.imag:
            return False
        infinity = literal.real
        if self.op in ("Max", "Maximum", "Min", "Minimum"):
            return self.op.startswith("Max" if infinity < 0 else "Min")
        if self.op in ("Clip", "ClipByValue"):
            return self.place in ((1, "min") if infinity < 0 else (2, "max"))
        return infinity < 0 if self.op in _FILLING_OPS else bool(_SELECTING_OPS.fullmatch(self.op))


UNUSED = Use("no op", 0)  # Exporters leave such constants behind.
FALLBACK = Use("the case that an input is not finite", 0)

Uses = Callable[[], Iterable[Use]]  # Returns the uses of one tensor.


class Node(NamedTuple):
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    settings: Callable[[], Mapping[str, float]] = dict  # Reads its attributes that are single numbers.
    module: Callable[[], str] = str  # Reads the path of the module that it was exported from, if that is known.


class UseFinder:
    """Finds the ops that use each value of a graph.

    The nodes are read only on demand, as most models never need them.
    """

    def __init__(self, nodes: Callable[[], Iterable[Node]]) -> None:
        self._read_nodes = nodes

    @cached_property
    def nodes(self) -> list[Node]:
        return list(self._read_nodes())

    @cached_property
    def _consumers(self) -> dict[str, list[tuple[Node, int]]]:
        consumers: dict[str, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for position, name in enumerate(node.inputs):
                consumers.setdefault(name, []).append((node, position))
        return consumers

    def of(self, name: str) -> Iterator[Use]:
        return (Use(node.op, position) for node, position in self.nodes_using(name))

    def nodes_using(self, name: str) -> Iterator[tuple[Node, int]]:
        """Each node that uses a value, with the input's position. It looks through ops that only pass the value on."""
        seen, pending = {name}, [name]
        while pending:
            for node, position in self._consumers.get(pending.pop(), ()):
                if node.op not in _PASS_THROUGH_OPS:
                    yield node, position
                elif position == 0 or node.op == "Concat":
                    pending += set(node.outputs) - seen
                    seen.update(node.outputs)


class GraphTensors:
    """Adds a graph's tensors to a file, under unique names."""

    def __init__(self, file: TensorFile) -> None:
        self.file, self._counts = file, Counter[str]()

    def add(self, name: str, dtype: DType, source: Source, uses: Uses) -> Tensor:
        """Adds and returns a tensor. A scalar NaN or Inf whose every use is harmless is listed as skipped instead."""
        self._counts[name] += 1
        tensor = Tensor(name if self._counts[name] == 1 else f"{name}#{self._counts[name]}", dtype, source)
        is_scalar_or_shape = tensor.size <= (1 if dtype.inexact else limits.AXES)
        if is_scalar_or_shape and not PARAMETER_KEY.search(name):
            tensor.role = "constant"
        if tensor.role == "constant" and tensor.size == 1 and dtype.inexact:
            value = complex(decode(source.read(boxes.whole(tensor.shape), Fetcher()), dtype).item())
            found = set() if cmath.isfinite(value) else set(uses())
            if found and all(use.is_harmless(value) for use in found):
                ops = words.listing(sorted({use.op for use in found}))
                self.file.skip(tensor.name, f"a literal {words.number(value.real)} for {ops}")
                return tensor
        self.file.tensors.append(tensor)
        limits.check("the number of tensors", len(self.file.tensors), limits.TENSORS)
        return tensor
