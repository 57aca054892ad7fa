"""What the tracer must know of an op. It comes from the op's schema, and from its name where that is silent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from tensorcheck.frameworks.pytorch import private


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATE = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
ARRIVE = _names("lift_fresh lift_fresh_copy set")
# Their first argument gives only a shape and a type.
OVERWRITE = ALLOCATE | _names(
    "copy fill zero set normal uniform bernoulli random exponential cauchy log_normal geometric"
    " full_like zeros_like ones_like rand_like randn_like new_full new_zeros new_ones"
)
MOVE = _names(
    "clone copy to_copy to contiguous reshape flatten cat stack index index_select index_put index_put_impl index_copy"
    " gather scatter slice_scatter select_scatter where masked_fill repeat roll flip constant_pad_nd pad triu tril"
)
# No mask goes through these, but as the first argument of those that add one.
MIX = _names(
    "mm bmm matmul linear addmm baddbmm addbmm mv addmv dot einsum convolution conv1d conv2d conv3d embedding"
    " layer_norm native_layer_norm group_norm native_group_norm batch_norm native_batch_norm rms_norm"
)
ADD_A_MASK = _names("addmm baddbmm addbmm addmv")
_FILL = _names("full full_like new_full scalar_tensor masked_fill where mul")
LOGARITHMS = _names("log log2 log10 log1p logit xlogy atanh erfinv lgamma digamma special_ndtri special_entr")
DIVISIONS = _names("div true_divide reciprocal rsqrt pow addcdiv floor_divide")
# Their results are finite if their first argument is.
_INERT = _names("clone relu threshold_backward select_backward slice_backward zeros_like ones_like")
_LEAVE = _names("local_scalar_dense item argmax argmin")
_RANK = _names("topk max min")  # With a dim they return indices, which a NaN wins.
_ELEMENTWISE = _names("to_copy to copy masked_fill where")
_ONLY_RESHAPE = _names("unsafe_view")
_COLLECTIVES = ("c10d", "_c10d_functional")


class Role(Enum):
    NEW = auto()  # It returns new tensors, and that is all.
    VIEW = auto()
    IN_PLACE = auto()  # It writes to its first argument, and returns that.
    SPECIAL = auto()


class Call(NamedTuple):
    """An op on one set of operands. A foreach op is many."""

    operands: Sequence[Any]  # What it reads: tensors and numbers.
    results: Sequence[Any]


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

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [*args, *(kwargs.get(name) for name in self.arguments[len(args) :])]

    def writes(self, values: Sequence[Any]) -> Sequence[int]:
        """Batch norm's schema does not say that it updates its statistics."""
        if "running_mean" in self.arguments and "training" in self.arguments and "backward" not in self.name:
            names = ("running_mean", "running_var") if values[self.arguments.index("training")] else ()
            return [*self.written, *map(self.arguments.index, names)]
        return self.written

    def calls(self, values: Sequence[Any], result: Any) -> Iterator[Call]:
        read = [value for position, value in enumerate(values) if position not in self.unread]
        outputs = [result, *(values[position] for position in self.writes(values))]
        if not self.is_batched:
            yield Call(list(_operands(read)), list(dict.fromkeys(tensors_in(outputs))))
            return
        count = len(values[0])

        def nth(values: Sequence[Any], n: int) -> list[Any]:
            return [value[n] if isinstance(value, list | tuple) and len(value) == count else value for value in values]

        for n in range(count):
            yield Call(list(_operands(nth(read, n))), list(dict.fromkeys(tensors_in(nth(outputs, n)))))


def tensors_in(values: Any) -> Iterator[Any]:
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def _operands(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) in (int, float):
            yield value
        else:
            yield from tensors_in(value)


def describe(func: Any) -> Op:
    if (schema := private.schema_of(func)) is None:
        return Op(func, func, func.name(), func.name(), Role.SPECIAL)
    namespace, _, name = schema.name.partition("::")
    function = name.removeprefix("_foreach_").strip("_")
    written = [n for n, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]
    unread = [n for n, each in enumerate(schema.arguments) if each.is_out] + ([0] if function in OVERWRITE else [])
    is_batched = name.startswith(("_foreach_", "_amp_foreach_")) or (name.startswith("_fused_") and bool(written))
    is_batched = is_batched and isinstance(schema.arguments[0].type, torch.ListType)
    aliases = func.is_view or function in _ONLY_RESHAPE or torch.Tag.inplace_view in func.tags
    # In inference mode, `to` and `reshape` come undecomposed. They call themselves views, and may copy.
    may_alias = aliases and private.is_composite(func)
    arguments = [each.name for each in schema.arguments]
    ranks = function in _RANK and len(schema.returns) == 2
    is_special = function in ALLOCATE | ARRIVE | _LEAVE or namespace in _COLLECTIVES or "running_mean" in arguments
    if aliases and not may_alias and function not in ARRIVE:
        role = Role.VIEW
    elif is_special or may_alias or ranks:
        role = Role.SPECIAL
    elif written == [0] and len(schema.returns) == 1:
        role = Role.IN_PLACE
    else:
        role = Role.SPECIAL if written else Role.NEW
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
        leaves=function in _LEAVE,
        ranks=ranks,
        is_collective=namespace in _COLLECTIVES,
    )


def _is_pointwise_foreach(name: str) -> bool:
    return name.startswith("_foreach_") and name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum")
