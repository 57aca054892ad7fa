"""What the tracer must know of an op. It comes from the op's schema, and from its name where that is silent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from tensorcheck.tracing.functions import ALLOCATE, names_in, tested_by
from tensorcheck.tracing.pytorch import private
from tensorcheck.tracing.pytorch.values import TorchValues
from tensorcheck.tracing.values import Call, Operand

ARRIVE = names_in("lift_fresh lift_fresh_copy set")
# Their first argument gives only a shape and a type.
OVERWRITE = ALLOCATE | names_in(
    "copy fill zero set normal uniform bernoulli random exponential cauchy log_normal geometric"
    " full_like zeros_like ones_like rand_like randn_like new_full new_zeros new_ones"
)
_FILL = names_in("full full_like new_full scalar_tensor masked_fill where mul")
# Their results are finite if their first argument is.
_INERT = names_in("clone relu threshold_backward select_backward slice_backward zeros_like ones_like")
_HIDING = names_in("to_copy to copy ne eq reciprocal div")
_LEAVE = names_in("argmax argmin")
_RANK = names_in("topk max min")  # With a dim they return indices, which a NaN wins.
_ELEMENTWISE = names_in("to_copy to copy masked_fill where")
_ONLY_RESHAPE = names_in("unsafe_view")
_COLLECTIVES = ("c10d", "_c10d_functional")


class Role(Enum):
    NEW = auto()  # It returns new tensors, and that is all.
    VIEW = auto()
    IN_PLACE = auto()  # It writes to its first argument, and returns that.
    SPECIAL = auto()


@dataclass(frozen=True, slots=True)
class Op:
    func: Any  # Kept alive, since its id is the key.
    call: Any
    name: str
    function: str
    role: Role
    arguments: Sequence[str] = ()
    written: Sequence[int] = ()
    unread: Sequence[int] = ()
    is_pointwise: bool = False
    is_batched: bool = False
    may_alias: bool = False
    leaves: bool = False
    ranks: bool = False
    is_collective: bool = False
    fills: bool = False
    is_inert: bool = False
    hides: bool = False  # Whether it matters that it was given a NaN or Inf, though its result may show none.

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [*args, *(kwargs.get(name) for name in self.arguments[len(args) :])]

    def writes(self, values: Sequence[Any]) -> Sequence[int]:
        """Batch norm's schema does not say that it updates its statistics."""
        if "running_mean" in self.arguments and "training" in self.arguments and "backward" not in self.name:
            names = ("running_mean", "running_var") if values[self.arguments.index("training")] else ()
            return [*self.written, *map(self.arguments.index, names)]
        return self.written

    def calls(self, values: Sequence[Any], result: Any, earlier: Mapping[int, Any]) -> Iterator[Call]:
        """A foreach op is many calls. `earlier` has, by id, a copy of each tensor that the op overwrote, or None."""
        read = [value for position, value in enumerate(values) if position not in self.unread]
        outputs = [result, *(values[position] for position in self.writes(values))]
        if not self.is_batched:
            yield self._call(read, outputs, earlier)
            return
        count = len(values[0])

        def nth(values: Sequence[Any], n: int) -> list[Any]:
            return [value[n] if isinstance(value, list | tuple) and len(value) == count else value for value in values]

        for n in range(count):
            yield self._call(nth(read, n), nth(outputs, n), earlier)

    def _call(self, read: Sequence[Any], outputs: Sequence[Any], earlier: Mapping[int, Any]) -> Call:
        results = {id(tensor): TorchValues(tensor) for tensor in tensors_in(outputs)}
        operands = []
        for value in read:
            if type(value) in (int, float):
                operands.append(Operand(None, number=value))
            for tensor in tensors_in(value):
                array, copy = results.get(id(tensor)) or TorchValues(tensor), earlier.get(id(tensor), tensor)
                operands.append(
                    Operand(array, None if copy is None else array if copy is tensor else TorchValues(copy))
                )
        return Call(self.name, self.function, self.is_pointwise, operands, list(results.values()))


def tensors_in(values: Any) -> Iterator[Any]:
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def describe(func: Any) -> Op:
    if (schema := private.schema_of(func)) is None:
        return Op(func, func, func.name(), func.name(), Role.SPECIAL)
    namespace, _, name = schema.name.partition("::")
    function = name.removeprefix("_foreach_").strip("_")
    written, unread = _written_and_unread(function, schema)
    is_batched = _is_batched(name, schema, written)
    aliases = func.is_view or function in _ONLY_RESHAPE or torch.Tag.inplace_view in func.tags
    # In inference mode, `to` and `reshape` come undecomposed. They call themselves views, and may copy.
    may_alias = aliases and private.is_composite(func)
    arguments = [each.name for each in schema.arguments]
    ranks = function in _RANK and len(schema.returns) == 2
    is_special = function in ALLOCATE | ARRIVE | _LEAVE or namespace in _COLLECTIVES or "running_mean" in arguments
    if aliases and not may_alias and function not in ARRIVE:
        role = Role.VIEW
    else:
        role = Role.SPECIAL if is_special or may_alias or ranks else _role_by_writes(written, len(schema.returns))
    return Op(
        func=func,
        call=private.direct_call(func),
        name=name.removeprefix("_"),
        function=function,
        role=role,
        arguments=arguments,
        written=written,
        unread=unread,
        is_pointwise=torch.Tag.pointwise in func.tags or function in _ELEMENTWISE or _is_pointwise_foreach(name),
        is_batched=is_batched,
        may_alias=may_alias,
        fills=function in _FILL,
        is_inert=function in _INERT and not is_batched and not written,
        hides=function in _HIDING or bool(tested_by(function)),
        leaves=function in _LEAVE,
        ranks=ranks,
        is_collective=namespace in _COLLECTIVES,
    )


def _is_pointwise_foreach(name: str) -> bool:
    return name.startswith("_foreach_") and name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum")


def _role_by_writes(written: Sequence[int], results: int) -> Role:
    if written == [0] and results == 1:
        return Role.IN_PLACE
    return Role.SPECIAL if written else Role.NEW


def _is_batched(name: str, schema: Any, written: Sequence[int]) -> bool:
    """Whether it takes lists of tensors, and does the same to each."""
    has_such_a_name = name.startswith(("_foreach_", "_amp_foreach_")) or (name.startswith("_fused_") and bool(written))
    return has_such_a_name and isinstance(schema.arguments[0].type, torch.ListType)


def _written_and_unread(function: str, schema: Any) -> tuple[list[int], list[int]]:
    """The positions of the arguments that an op writes to, and of those whose values it does not read."""
    written = [n for n, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]
    unread = [n for n, each in enumerate(schema.arguments) if each.is_out]
    return written, unread + ([0] if function in OVERWRITE else [])
