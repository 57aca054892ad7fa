"""Sees every op, and screens what it has written. All that a healthy op costs is in this file and `is_clean`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorcheck.tracing.functions import ALLOCATE
from tensorcheck.tracing.pytorch import ops, private, values
from tensorcheck.tracing.pytorch.ops import Op, Role, tensors_in
from tensorcheck.tracing.pytorch.private import is_capturing, next_node_number
from tensorcheck.tracing.pytorch.sites import GraphSites
from tensorcheck.tracing.pytorch.updates import Updates
from tensorcheck.tracing.pytorch.uses import Uses
from tensorcheck.tracing.pytorch.values import TorchValues, is_clean
from tensorcheck.tracing.tracer import Tracer

_MOST_COPIED = 1 << 26  # Bytes of an operand that an op overwrites, kept so that its values can be shown.
FOUND_IN_OPERANDS = "_tensorcheck_found"
_NO_KEYWORDS: Mapping[str, Any] = {}
_NEW, _VIEW, _IN_PLACE, _TENSOR = Role.NEW, Role.VIEW, Role.IN_PLACE, torch.Tensor


class Screen(private.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer, sites: GraphSites, uses: Uses, updates: Updates, *, fill_empty: bool) -> None:
        super().__init__()
        self.tracer, self.blame, self.sites = tracer, tracer.blame, sites
        self.fill_empty, self.uses, self.updates = fill_empty, uses, updates
        self._any_marks = self.blame.marks.any_alive
        self.count = 0
        self._ops: dict[int, Op] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and that guard is slow.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = _NO_KEYWORDS
    ) -> Any:
        if is_capturing():
            return func(*args, **kwargs)
        if types and any(map(values.is_dispatching, types)):
            return NotImplemented  # The subclass turns it into plain ops, which come here.
        op = self._ops.get(id(func)) or self._ops.setdefault(id(func), ops.describe(func))
        if not self.tracer.is_checking:
            return self._run(op, args, kwargs)
        self.count += 1
        if self.count == 1:
            self.tracer.program.changed()
        if op.hides and self._any_marks():
            self.uses.op_began(op, args, kwargs)
        if (upcoming := next_node_number()) != self.sites.next_node:
            self.sites.note_nodes(op.name, upcoming)
        if op.role is _VIEW or (op.is_inert and not values.may_be_marked(args[0], self.blame.marks)):
            return op.call(*args, **kwargs)
        if op.fills:
            self.blame.masks.learn(args)
        # Most of an optimizer's many small ops take the short way too.
        if op.role is not _NEW and (op.role is not _IN_PLACE or not self.sites.updates or self.sites.calls):
            return self._special(op, args, kwargs)
        return self._plain(op, args, kwargs)

    def _plain(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self._run(op, args, kwargs)
        if not (is_clean(result) if type(result) is _TENSOR else all(map(is_clean, tensors_in(result)))):
            self._examine(op, op.bound(args, kwargs), result, {id(args[0]): None} if op.written else {})
        elif op.written and self.blame.marks.any_alive():
            self._wipe([result])
        return result

    def _run(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.written and self.updates.is_measuring and (compare := self.updates.measuring(op, args, kwargs)):
            result = op.call(*args, **kwargs)
            compare()
            return result
        try:
            if args and type(args[0]) is _TENSOR and args[0].dtype.is_complex:
                with private.with_lazy_bits():
                    return op.call(*args, **kwargs)
            return op.call(*args, **kwargs)
        except RuntimeError as error:
            if self.tracer.is_checking:
                read = tensors_in([*args, *kwargs.values()])
                found = [each for tensor in read for each in self.blame.look_into(TorchValues(tensor), op.name)]
                setattr(error, FOUND_IN_OPERANDS, found)
            raise

    def _special(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.is_collective:
            return self._collective(op, args, kwargs)
        if op.leaves:
            self.uses.leaves(args[0], op.name)
            return self._run(op, args, kwargs)
        if op.ranks:
            self.uses.leaves(args[0], op.name)
        bound = op.bound(args, kwargs)
        written = list(tensors_in([bound[position] for position in op.writes(bound)]))
        earlier = {id(tensor): self._copy(op, tensor) for tensor in written}
        result = self._run(op, args, kwargs)
        if op.function in ops.ARRIVE:
            self.blame.arrived(TorchValues(result), op.name, keeps_marks=op.function == "set")
        elif not op.may_alias or _is_a_copy(result, args[0]):
            if self.fill_empty and op.function in ALLOCATE and values.parts(result):
                result.fill_(math.nan)
            outputs = written if written and result is written[0] else [*written, *tensors_in(result)]
            if not all(map(is_clean, outputs)):
                self._examine(op, bound, result, earlier)
            elif self.blame.marks.any_alive():
                self._wipe(written)
        if written and torch.is_grad_enabled() and private.is_view(written[0]):
            self.sites.note_write_to_view(op.name)
        return result

    def _wipe(self, written: Sequence[Any]) -> None:
        for tensor in written:
            if values.may_be_marked(tensor, self.blame.marks):
                for part in TorchValues(tensor).parts():
                    self.blame.marks.wipe(part)

    def _copy(self, op: Op, tensor: Any) -> Any:
        """An optimizer's own state is not worth it: the update's other operands tell the story."""
        if self.sites.updates or 0 in op.unread or not values.parts(tensor):
            return None
        if op.is_pointwise and tensor.numel() * tensor.element_size() <= _MOST_COPIED:
            return tensor.clone()
        self.blame.look_into(TorchValues(tensor), op.name)  # What it holds already must not be laid to this op.
        return None

    def _collective(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Its results come later, from another thread."""
        sent = self.uses.suspects_in(tensors_in(args), op.name)
        for found in sent:
            self.tracer.hand_over(found)
        result = op.call(*args, **kwargs)
        for tensor in tensors_in([args, result]):
            for part in values.parts(tensor):
                self.blame.received[part.untyped_storage()] = op.name, sent
                self.blame.marks.forget_unread(part.untyped_storage())
        return result

    def _examine(self, op: Op, bound: Sequence[Any], result: Any, earlier: Mapping[int, Any]) -> None:
        received = self.blame.received
        if received and op.function == "copy":  # Gloo receives into a buffer of its own, and then copies that.
            for target, source in zip(values.parts(bound[0]), values.parts(bound[1]), strict=False):
                if target.untyped_storage() in received:
                    received.setdefault(source.untyped_storage(), received[target.untyped_storage()])
        for call in op.calls(bound, result, earlier):
            self.blame.examine(call)


def _is_a_copy(result: Any, operand: Any) -> bool:
    if not isinstance(result, torch.Tensor) or not isinstance(operand, torch.Tensor):
        return False
    storages = [[part.untyped_storage() for part in values.parts(tensor)] for tensor in (result, operand)]
    return storages[0] != storages[1]
