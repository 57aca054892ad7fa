"""The tensors of a computation graph, among which are the literals of its program."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from tensorcheck.core import boxes, limits, words
from tensorcheck.core.dtypes import DType
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.formats.common.protobuf import Message
from tensorcheck.numerics.decode import decode

# The ops of ONNX and TensorFlow for which an infinity is a mask or a bound.
_TAKES_INFINITY = re.compile(
    r"Where|Select(V2)?|Clip(ByValue)?|M(ax|in)(imum)?|Pad(V2)?|Fill|Expand|ConstantOfShape|Cast(Like)?"
    r"|(Not)?Equal|(Greater|Less)(Or)?(Equal)?|NonMaxSuppression\w*"
)
_OUTPUT = re.compile(r"(:output)?:0$")  # How TensorFlow names a constant's value.
_LEARNED = re.compile("weight|bias|kernel")


Ops = Callable[[], Iterable[str]]  # Gives those that take a tensor.


class Users:
    """The ops that take each value of a graph. Few models have a tensor for which that is asked."""

    def __init__(self, owner: Message, nodes: int, inputs: int, op: int) -> None:
        """The numbers are those of the fields."""
        self.owner, self.nodes, self.inputs, self.op = owner, nodes, inputs, op

    @cached_property
    def _ops(self) -> dict[str, set[str]]:
        ops: dict[str, set[str]] = {}
        for node in self.owner.messages(self.nodes):
            for name in node.texts(self.inputs):
                ops.setdefault(_OUTPUT.sub("", name), set()).add(node.text(self.op))
        return ops

    def of(self, name: str) -> set[str]:
        return self._ops.get(_OUTPUT.sub("", name), set())


class Graph:
    def __init__(self, file: TensorFile) -> None:
        self.file, self._counts = file, Counter[str]()

    def add(self, name: str, dtype: DType, source: Source, users: Ops) -> Tensor:
        self._counts[name] += 1
        tensor = Tensor(name if self._counts[name] == 1 else f"{name}#{self._counts[name]}", dtype, source)
        if tensor.size <= (1 if dtype.inexact else limits.AXES) and not _LEARNED.search(name):  # Such as a shape.
            tensor.role = "constant"
        if tensor.size == 1 and dtype.kind == "float":
            value = float(decode(source.read(boxes.whole(tensor.shape), Fetcher()), dtype).item())
            if math.isinf(value) and (ops := set(users())) and all(map(_TAKES_INFINITY.fullmatch, ops)):
                self.file.skip(tensor.name, f"a literal {words.number(value)} for {words.listing(sorted(ops))}")
                return tensor
        self.file.tensors.append(tensor)
        limits.check("the number of tensors", len(self.file.tensors), limits.TENSORS)
        return tensor
