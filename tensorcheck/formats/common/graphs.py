"""The tensors of a computation graph, among which are the literals of its program."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from tensorcheck.core import boxes, limits, words
from tensorcheck.core.dtypes import DType
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.formats.common.protobuf import Message
from tensorcheck.numerics.decode import decode

# The ops of ONNX and TensorFlow for which an infinity is a mask.
_TAKES_INFINITY = re.compile(
    r"Where|Select(V2)?|Pad(V2)?|Fill|Expand|ConstantOfShape|Cast(Like)?"
    r"|(Not)?Equal|(Greater|Less)(Or)?(Equal)?|NonMaxSuppression\w*"
)
_OUTPUT = re.compile(r"(:output)?:0$")  # How TensorFlow names a constant's value.
_LEARNED = re.compile("weight|bias|kernel")


class Use(NamedTuple):
    op: str
    place: int | str  # An input's position, or an attribute's name.

    def is_harmless(self, infinity: float) -> bool:
        if self.op in ("Max", "Maximum", "Min", "Minimum"):
            return self.op.startswith("Max" if infinity < 0 else "Min")
        if self.op in ("Clip", "ClipByValue"):
            return self.place in ((1, "min") if infinity < 0 else (2, "max"))
        return bool(_TAKES_INFINITY.fullmatch(self.op))


Uses = Callable[[], Iterable[Use]]  # Of one tensor.


class Users:
    """The ops that take each value of a graph. Few models have a tensor for which that is asked."""

    def __init__(self, owner: Message, nodes: int, inputs: int, op: int) -> None:
        """The numbers are those of the fields."""
        self.owner, self.nodes, self.inputs, self.op = owner, nodes, inputs, op

    @cached_property
    def _ops(self) -> dict[str, set[Use]]:
        ops: dict[str, set[Use]] = {}
        for node in self.owner.messages(self.nodes):
            for position, name in enumerate(node.texts(self.inputs)):
                ops.setdefault(_OUTPUT.sub("", name), set()).add(Use(node.text(self.op), position))
        return ops

    def of(self, name: str) -> set[Use]:
        return self._ops.get(_OUTPUT.sub("", name), set())


class Graph:
    def __init__(self, file: TensorFile) -> None:
        self.file, self._counts = file, Counter[str]()

    def add(self, name: str, dtype: DType, source: Source, users: Uses) -> Tensor:
        self._counts[name] += 1
        tensor = Tensor(name if self._counts[name] == 1 else f"{name}#{self._counts[name]}", dtype, source)
        if tensor.size <= (1 if dtype.inexact else limits.AXES) and not _LEARNED.search(name):  # Such as a shape.
            tensor.role = "constant"
        if tensor.size == 1 and dtype.kind == "float":
            value = float(decode(source.read(boxes.whole(tensor.shape), Fetcher()), dtype).item())
            if math.isinf(value) and (uses := set(users())) and all(use.is_harmless(value) for use in uses):
                ops = words.listing(sorted({use.op for use in uses}))
                self.file.skip(tensor.name, f"a literal {words.number(value)} for {ops}")
                return tensor
        self.file.tensors.append(tensor)
        limits.check("the number of tensors", len(self.file.tensors), limits.TENSORS)
        return tensor
