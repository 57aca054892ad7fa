"""PyTorch's back end with the full tracer at rest. It records each step, and screens it once, before the update."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch

from tensorcheck.tracing.events import Birth, Cause, Found, Sighting, Site, Trail, Where
from tensorcheck.tracing.host.blame import HostBlame
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.learning import WASTED_STEPS, WastedSteps, wasted
from tensorcheck.tracing.patches import wrapped
from tensorcheck.tracing.pytorch import private
from tensorcheck.tracing.pytorch.backend import Function, PyTorch
from tensorcheck.tracing.pytorch.guard.inquiry import Inquiry, Pass, Update
from tensorcheck.tracing.pytorch.guard.peaks import Peaks, are_bad, bad_among, is_at_hand
from tensorcheck.tracing.pytorch.guard.ranks import on_any_rank
from tensorcheck.tracing.pytorch.guard.recorder import Recorder
from tensorcheck.tracing.pytorch.guard.tape import Entry, Tape
from tensorcheck.tracing.pytorch.modules import unwrapped
from tensorcheck.tracing.pytorch.ops import tensors_in
from tensorcheck.tracing.pytorch.state import leaves_of
from tensorcheck.tracing.tracer import ENDLESS_SKIPS, Tracer

# The program's preparation runs under the full tracer, which so knows its masks and placeholders. It ends with the
# first call of a model, or after this many ops.
_MOST_OPS_OF_PREPARATION = 50_000
_SCALED_OVERFLOW = Birth("backward", "unknown", "", [], "+inf", Cause.OVERFLOW, Site(), 0, (), 1, 1, "", scaled=True)
_NORMS = ("clip_grad_norm_", "get_total_norm")
_STATE_CHECKED_EVERY = 64  # Steps. An Inf in an optimizer's state may freeze a weight, and never reach it.
_CLIP_OVERFLOW = _SCALED_OVERFLOW._replace(function="norm", scaled=False)


class Guard(PyTorch):
    def __init__(self, tracer: Tracer, host: HostBlame, *, is_late: bool) -> None:
        super().__init__(tracer, host, fill_empty=False, is_late=is_late)
        self._generators: list[Any] = []  # The models' own.
        self.tape = Tape(self.sites.here, self._generators)
        self.inquiry = Inquiry(self.state, self._tracing, self._generators)
        self._recorder = Recorder(self._record)
        self._is_preparing, self._is_in_scaler, self._has_traced_update = True, False, False
        self._checks = 0
        self._passes: list[Pass] = []  # Since the last update. They are kept after it, for a second optimizer.
        self._are_passes_checked = True
        self._unscaled = ByIdentity[Sequence[Any]]()  # The losses that a scaler has multiplied, by its result.
        self._outputs: dict[int, tuple[Entry, list[tuple[str, Any]], bool]] = {}  # Unchecked ones, by their model.
        self._replaced = Peaks()  # Gradients as backward left them, and the norms that they were clipped by.
        self._has_scaled_grad = False  # Whether a loss may hold an overflow that a scaler has caused.
        self._clip_overflow: Birth | None = None  # The origin, if the latest clip was by an infinite norm.
        self._wasted, self._skipped_passes = WastedSteps[list[Pass]](), list[Pass]()
        self._calls_without_backward, self._is_training = Counter[int](), False
        self._loss_before_evaluation: Entry | None = None

    @property
    def ops(self) -> int:  # type: ignore[override]
        return self.screen.count + self._checks

    def attach(self) -> None:
        enter = self.undo.enter_context
        self._hook(torch.optim.Optimizer, ["zero_grad"], self._zero_gradients)
        self._hook(torch.nn.Module, ["zero_grad"], self._zero_gradients)
        self._hook(torch.nn.utils, [name for name in _NORMS if hasattr(torch.nn.utils, name)], self._clip)
        enter(wrapped(torch, "compile", self._compile))
        enter(private.calling_custom_functions(self._call_as_one))
        self._hook(torch, ["from_numpy"], self._load)
        enter(self._recorder.in_this_thread())
        super().attach()

    def _hook_uses(self) -> None:
        """Values that are only printed are not followed."""

    def _run_eagerly(self, dynamo: ModuleType) -> None:
        """Compiled code stays compiled."""
        self.undo.enter_context(private.before_compiled_calls(self._end_preparation))
        private.never_compile(getattr(torch.nn.Module, private.MODULE_CALL), torch.autograd.Function.apply)
        private.never_compile(Recorder.__torch_function__, torch.autograd.backward, with_callees=True)

    @contextmanager
    def in_new_thread(self) -> Iterator[None]:
        with super().in_new_thread(), self._recorder.in_this_thread():
            yield

    def _stays_in_other_threads(self) -> bool:
        return False

    # Recording

    def _end_preparation(self) -> None:
        if self._is_preparing:
            self._is_preparing = False
            self.state.check_state()
            self._rest(True)

    def _rest(self, is_resting: bool) -> None:
        self.tracer.rest(is_resting)
        self._follow_tracer()

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._is_preparing and self.screen.count > _MOST_OPS_OF_PREPARATION:
            self._end_preparation()
        if self._is_preparing:
            return function(*args, **kwargs)
        return self.tape.call(function, args, kwargs)

    def _load(self, load: Function, /, *args: Any) -> Any:
        """`from_numpy` passes the recorder by."""
        return self._record(load, args, {}) if self._recorder.is_on else load(*args)

    def _call_as_one(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled function or a custom autograd Function is one entry of the tape, as a module is."""
        if self.local.is_unobserved or self.tracer.is_replaying or not self._recorder.is_on:
            return function(*args, **kwargs)
        self._end_preparation()
        with self._recorder.paused():
            return self._enter_on_tape(function, function, args, kwargs)[1]

    def _enter_on_tape(self, recorded: Any, call: Function, args: Any, kwargs: Any) -> tuple[Entry, Any]:
        entry = self.tape.entry_for(recorded, args, kwargs)
        result = self._unobserved(call, *args, **kwargs)
        self.tape.made(entry, result)
        return entry, result

    def _compile(self, compile: Function, /, *args: Any, **kwargs: Any) -> Any:
        compiled, model = compile(*args, **kwargs), args[0] if args else kwargs.get("model")
        if model is None or isinstance(compiled, torch.nn.Module):
            return compiled
        owner = getattr(model, "__self__", None)

        @wraps(compiled)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            if isinstance(owner, torch.nn.Module) and not self.tracer.is_replaying:  # From `model.compile()`.
                self._meet(owner)
            return self._call_as_one(compiled, *args, **kwargs)

        private.never_compile(recorded)
        return recorded

    def _meet(self, module: Any) -> None:
        if module not in self.modules.names:
            with self._recorder.paused(), self._checking():
                self.state.check_model(model := self.modules.name(module))
                self.inquiry.accept_state_of(model)
            attributes = (value for each in model.modules() for value in vars(each).values())
            self._generators += [each for each in attributes if isinstance(each, torch.Generator)]

    def _call_module(self, call: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.tracer.is_replaying or not self._is_ours() or private.is_capturing():
            return super()._call_module(call, module, *args, **kwargs)
        if private.current_node() is not None:
            return call(module, *args, **kwargs)
        self._end_failed_updates()
        self._meet(module)
        self._end_preparation()
        if _is_a_whole_program(module):
            return call(module, *args, **kwargs)
        with self._recorder.paused():
            number = self.modules.names[module].number
            if number in self._outputs:
                self._check_outputs()
            self._note_model_call(module, number)
            if self._is_training:
                self._loss_before_evaluation = self.tape.latest_differentiable
            entry, result = self._enter_on_tape(module, partial(call, module), args, kwargs)
            self._note_outputs(module, number, entry, result)
        return result

    def _note_model_call(self, module: Any, number: int) -> None:
        step = self.tracer.step
        super()._note_model_call(module, number)
        if self.tracer.step != step:
            self.tape.forget_old_entries()

    def _note_outputs(self, module: Any, number: int, entry: Entry, result: Any) -> None:
        is_evaluation = self._is_evaluating(module)
        self._is_training = not is_evaluation
        if not is_evaluation:
            self._calls_without_backward[number] += 1
        if is_evaluation or self.tracer.clock.is_inference:
            outputs = self._named_outputs(self.modules.names[module].path, result)
            self._outputs[number] = entry, outputs, is_evaluation
            if self.tracer.clock.is_inference or all(is_at_hand(tensor) for _, tensor in outputs):
                self._check_outputs()

    def _scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = scale(scaler, *args, **kwargs)
        for scaled, loss in zip(tensors_in(result), tensors_in([*args, *kwargs.values()]), strict=False):
            self._unscaled[scaled] = [loss.detach()]
        return result

    def _backward(self, backward: Function, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.tracer.is_replaying:
            return super()._backward(backward, tensors, grad_tensors, *args, **kwargs)
        if private.current_node() is not None:
            return backward(tensors, grad_tensors, *args, **kwargs)
        self._end_preparation()
        with self._recorder.paused():
            roots = list(tensors_in(tensors))
            if self._older_optimizers:
                self._find_optimizer(roots)
            entry = self.tape.entry_for(torch.autograd.backward, (tensors, grad_tensors), {})
            roots_of_losses = [root for root in roots if grad_tensors is None or root.numel() == 1]
            losses = [loss for root in roots_of_losses for loss in self._unscaled.get(root) or [root.detach()]]
            if any(root.grad_fn for root in roots):
                self._add_pass(Pass(entry, losses))
            result = self._unobserved(backward, tensors, grad_tensors, *args, **kwargs)
            if self.tracer.clock.has_optimizer:
                self._replaced.add(self.inquiry.gradients())
            else:  # The program updates its weights by hand.
                self.inquiry.trained_by_hand = leaves_of(roots)
                self._check_step(self.inquiry.trained_by_hand)
                self.inquiry.last_update = Update(entry.site, self.tracer.step)
                self.tape.forget_old_entries()
            self.tracer.backward_ended()
        return result

    def _grad(self, grad: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.tracer.is_checking:
            return super()._grad(grad, outputs, *args, **kwargs)
        if self._recorder.is_on and not self.sites.here().library:
            with self._recorder.paused():
                losses = [root.detach() for root in tensors_in(outputs) if root.numel() == 1]
                self._has_scaled_grad |= any(root in self._unscaled for root in tensors_in(outputs))
                if losses:
                    self._add_pass(Pass(self.tape.entry_for(torch.autograd.backward, (outputs,), {}), losses))
                if not self.tracer.clock.has_optimizer:
                    self._check_step([])
        return grad(outputs, *args, **kwargs)

    def _add_pass(self, added: Pass) -> None:
        self._passes = [*([] if self._are_passes_checked else self._passes), added]
        self._are_passes_checked = False
        self._calls_without_backward.clear()
        self._loss_before_evaluation = None

    def _clip(self, clip: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            norm = clip(*args, **kwargs)
            dtype = str(norm.dtype).removeprefix("torch.")
            self._clip_overflow = _CLIP_OVERFLOW._replace(
                op=clip.__name__.lstrip("_"), site=self.sites.here(), dtype=dtype
            )
            self._replaced.add([norm])
        return norm

    def _zero_gradients(self, zero: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            if not self._are_passes_checked and not self.tracer.is_replaying:  # The program skips this step.
                self._check_step(self.inquiry.parameters(), is_dropped=True, is_alone=True)
            return zero(owner, *args, **kwargs)

    # The update

    def _make_optimizer(self, init: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        super()._make_optimizer(init, optimizer, *args, **kwargs)
        with self._recorder.paused():
            self.inquiry.release_optimizers()
        self.inquiry.optimizers[optimizer] = None

    def _step_hook(self, hook: Function) -> Function:
        uncompiled: Function = private.outside_of_compiled_code(lambda *given: hook(*given))
        return uncompiled

    def _optimizer_will_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_ours():
            return None
        self._end_preparation()
        super()._optimizer_will_step(optimizer, args, kwargs)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._before_update(optimizer)

        def checked() -> Any:
            """The gradients exist only after the closure."""
            self._after_update()
            loss = closure()
            self._before_update(optimizer)
            return loss

        return (args, kwargs | {"closure": checked}) if "closure" in kwargs else ((args[0], checked, *args[2:]), kwargs)

    def _before_update(self, optimizer: Any) -> None:
        self._recorder.pause()
        self.inquiry.keep(optimizer)
        if not self._is_in_scaler:
            self._check_step(self.inquiry.parameters(optimizer))
        self.inquiry.last_update = Update(self.sites.here(), self.tracer.step)
        is_skipped = self._is_in_scaler and self.tracer.skips_in_a_row > 0
        is_wanted = not self._has_traced_update or self.updates.is_measuring
        if is_wanted and not (is_skipped or self.local.is_unobserved):
            self._has_traced_update = True
            self._rest(False)

    def _after_update(self) -> None:
        self._rest(True)
        self._recorder.resume()

    def _leave_update(self, optimizer: Any = None) -> None:
        step = self.tracer.step
        try:
            super()._leave_update(optimizer)
        finally:
            self._after_update()
        if self.tracer.step != step:
            self.tape.forget_old_entries()

    def _scaled_step(self, step: Function, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        self._begin_update(optimizer, sys._getframe())
        with self._recorder.paused():
            self._check_step(self.inquiry.parameters(optimizer), scaler=scaler)
            self._is_in_scaler = True
            try:
                result = step(scaler, optimizer, *args, **kwargs)
            finally:
                self._is_in_scaler = False
        self._end_update(optimizer)
        return result

    def _update_scale(self, update: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        update(scaler, *args, **kwargs)

    # The checks

    def _check_step(
        self, parameters: Sequence[Any], *, scaler: Any = None, is_dropped: bool = False, is_alone: bool = False
    ) -> None:
        """The one check of a step. Bad gradients do no harm if a scaler or the program drops them.

        It `is_alone` if other ranks cannot be relied on to make it too.
        """
        passes, inquiry = self._passes, self.inquiry
        is_new, self._are_passes_checked = not self._are_passes_checked, True
        self._count_check()
        has_bad_weights, has_bad_forward, has_bad_gradients, were_replaced, has_bad_outputs = on_any_rank(
            are_bad(self._peaks_of_step(parameters)), [] if is_alone else parameters
        )
        if has_bad_outputs:
            self._check_outputs()
        self._outputs.clear()
        if has_bad_weights or inquiry.has_lost_its_weights:
            inquiry.bad_weights()
        elif has_bad_forward and not (scaler and self._has_scaled_grad and has_bad_gradients):
            inquiry.bad_step(passes, parameters)
        elif scaler:
            self._note_scaled_step(scaler, passes, is_skipped=has_bad_gradients)
        elif has_bad_gradients and not is_dropped:
            inquiry.bad_step(passes, parameters)
        if is_new:
            cause = passes if has_bad_gradients or were_replaced else None
            self._wasted.note(passes[-1].entry.site.user, cause, keeps_first_cause=False)

    def _peaks_of_step(self, parameters: Sequence[Any]) -> list[Peaks]:
        inquiry, replaced, self._replaced = self.inquiry, self._replaced, Peaks()
        weights = Peaks().add(inquiry.unchecked(parameters))
        if self.tracer.step % _STATE_CHECKED_EVERY == _STATE_CHECKED_EVERY - 1:
            weights.add(tensor for _, _, tensor in inquiry.optimizer_state())
        forward = Peaks().add(loss for each in self._passes for loss in each.losses)
        forward.add((buffer for _, buffer in inquiry.buffers()), may_be_masked=True)
        gradients = Peaks().add(each.grad for each in parameters if each.grad is not None)
        return [weights, forward, gradients, replaced, self._peaks_of_outputs()]

    def _note_scaled_step(self, scaler: Any, passes: list[Pass], *, is_skipped: bool) -> None:
        """A healthy run skips steps too, and is not replayed."""
        self._skipped_passes = passes if is_skipped else []
        if not is_skipped:
            self.tracer.scaler_updated(1, None)
            return
        is_endless = (self.tracer.skips_in_a_row + 1) % ENDLESS_SKIPS == 0
        with self.tracer.replaying():
            cause = self.inquiry.cause_of_bad_gradients(passes, is_scaled=True) if is_endless else None
            overflow = self.tracer.sighting(Found("+inf", Trail(_SCALED_OVERFLOW)), Where.GRADIENT)
            self.tracer.scaler_updated(scaler.get_scale() if is_endless else 1, cause or overflow)
            self.inquiry.conclude()

    def _count_check(self) -> None:
        self._checks += 1
        if self._checks == 1:
            self.tracer.program.changed()

    def _peaks_of_outputs(self) -> Peaks:
        tensors = (tensor for _, outputs, _ in self._outputs.values() for _, tensor in outputs)
        return Peaks().add(tensors, may_be_masked=True)

    def _check_outputs(self) -> None:
        self._count_check()
        (is_bad,) = are_bad([self._peaks_of_outputs()])
        pending, self._outputs = self._outputs, {}
        if is_bad and not self.inquiry.bad_weights():
            for entry, outputs, is_evaluation in pending.values():
                self.inquiry.bad_output(entry, outputs, is_evaluation=is_evaluation)

    def _check_all(self) -> None:
        """What the next step would have checked."""
        with self._recorder.paused():
            if self._outputs:
                self._check_outputs()
            if self.inquiry.bad_weights():
                return
            if not self._are_passes_checked:
                self._check_step(self.inquiry.parameters(), is_dropped=self.tracer.clock.has_updated, is_alone=True)
            elif self.tape.latest and bad_among(self.inquiry.buffers(), may_be_masked=True):
                self.inquiry.bad_step([Pass(self.tape.latest, [])], [])

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            self.inquiry.bad_weights()
            with self._checking():
                self._check_checkpoint(args, kwargs)
            return save(*args, **kwargs)

    def behind(self, error: BaseException) -> list[Found] | None:
        if self._is_preparing:
            return super().behind(error)
        with self._recorder.paused():
            self._check_all()
            entries = [self.tape.latest, self.tape.latest_differentiable, *(each.entry for each in self._passes)]
            return self.inquiry.behind_exception(filter(None, entries))

    def finish(self, *, is_whole: bool) -> None:
        if self._is_preparing:
            super().finish(is_whole=is_whole)
            return
        self._check_all()
        with self._recorder.paused():
            self.inquiry.bad_weights(self.inquiry.weights_of_other_modules(self.older_modules))
            if cause := self._cause_of_skipped_steps() or self._cause_of_wasted_steps():
                self.tracer.record(cause, "error")
                self.inquiry.conclude()
            elif self.tracer.skips_in_a_row:
                self.tracer.judge_last_skips(self.inquiry.cause_of_bad_gradients(self._skipped_passes, is_scaled=True))
                self.inquiry.conclude()
        self.updates.report()

    def _cause_of_skipped_steps(self) -> Sighting | None:
        skipped = max(self._calls_without_backward.values(), default=0)
        if skipped < WASTED_STEPS or not self.tracer.clock.has_optimizer:
            return None
        losses = filter(None, (self.tape.latest_differentiable, self._loss_before_evaluation))
        found = next((each for loss in losses for each in self.inquiry.in_result_of(loss)), None)
        return found and wasted(self.tracer.sighting(found, Where.WASTED_STEPS), skipped)

    def _cause_of_wasted_steps(self) -> Sighting | None:
        if self.tracer.has_failed or not (streak := self._wasted.up_to_the_end()):
            return None
        steps, passes = streak
        cause = self.inquiry.cause_of_bad_gradients(passes, is_scaled=False)
        if not cause and self._clip_overflow:
            overflow = Trail(self._clip_overflow._replace(step=self.tracer.step - steps))
            cause = self.tracer.sighting(Found("+inf", overflow), Where.WASTED_STEPS)
        return wasted(cause or self.inquiry.unexplained_gradients(passes[-1]), steps)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        was_resting = self.tracer.is_resting
        self.tracer.rest(False)
        try:
            yield
        finally:
            self.tracer.rest(was_resting)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """For a replay."""
        was_resting, updates = self.tracer.is_resting, self.sites.updates
        with self._recorder.paused(), private.eagerly():
            self._rest(False)
            self.sites.updates = 0  # Its ops are not those of the optimizer that is about to step.
            try:
                yield
            finally:
                self.sites.updates = updates
                self._rest(was_resting)


def _is_a_whole_program(module: Any) -> bool:
    """A LightningModule's call may log and step, so the calls inside it are recorded instead."""
    return hasattr(type(unwrapped(module)), "training_step") and type(module).__name__ != "OptimizedModule"
