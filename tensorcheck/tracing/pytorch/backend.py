"""Hooks into the few calls that give a program its shape: modules, backward, optimizers, scalers and saving."""

import gc
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tensorcheck.tracing.backend import Backend
from tensorcheck.tracing.events import Found, Sighting, Site, Unseen, Where
from tensorcheck.tracing.host.blame import HostBlame
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.patches import once_imported, wrapped
from tensorcheck.tracing.pytorch import private, values
from tensorcheck.tracing.pytorch.mode import FOUND_IN_OPERANDS, Screen
from tensorcheck.tracing.pytorch.modules import Modules
from tensorcheck.tracing.pytorch.ops import tensors_in
from tensorcheck.tracing.pytorch.outputs import outputs_of
from tensorcheck.tracing.pytorch.sites import GRAPHS_KEPT, GraphSites
from tensorcheck.tracing.pytorch.state import ProgramState, leaves_of
from tensorcheck.tracing.pytorch.updates import Updates
from tensorcheck.tracing.pytorch.uses import Uses
from tensorcheck.tracing.pytorch.values import TorchValues
from tensorcheck.tracing.tracer import Tracer

Function = Callable[..., Any]


class _Update(NamedTuple):
    frame: FrameType  # That of the call to step().
    optimizer: int


class _Local(threading.local):
    def __init__(self) -> None:
        self.running: list[_Update] = []
        self.has_mode = False
        self.is_unobserved = False  # Whether it is inside a call whose modules are of no interest.
        self.follows_tracer = True  # If not, it keeps the mode in the steps that are not checked.


class PyTorch(Backend):
    def __init__(self, tracer: Tracer, host: HostBlame, *, fill_empty: bool, is_late: bool) -> None:
        """It `is_late` if the program may have made its models already."""
        super().__init__()
        self.tracer, self.blame, self.is_late = tracer, tracer.blame, is_late
        self.sites, self.modules = GraphSites(PyTorch._call_module.__code__, deque(maxlen=GRAPHS_KEPT)), Modules()
        self.blame.sites = self.sites
        self.state, self.uses = ProgramState(tracer, self.modules), Uses(tracer, host)
        self.updates, self.local = Updates(tracer, self.modules), _Local()
        self.screen = Screen(tracer, self.sites, self.uses, self.updates, fill_empty=fill_empty)
        self._threads = {threading.get_ident()}  # Those that have the mode.
        self._skipped_for: Sighting | None = None
        self._older_optimizers, self.older_modules = ByIdentity[None](), ByIdentity[None]()  # From before the trace.
        self._trained = ByIdentity[None]()  # The models that have run in training mode.

    @property
    def ops(self) -> int:  # type: ignore[override]
        return self.screen.count

    def attach(self) -> None:
        for each in gc.get_objects() if self.is_late else ():
            if issubclass(type(each), torch.nn.Module) and "_modules" in vars(each):
                self.modules.note_parent(each)
                self.older_modules[each] = None
            elif issubclass(type(each), torch.optim.Optimizer):
                self._older_optimizers[each] = None
        hooks: list[tuple[Any, str, Function]] = [
            (torch.autograd, "backward", self._backward),
            (torch.autograd, "grad", self._grad),
            (torch.optim.Optimizer, "__init__", self._make_optimizer),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "step", self._scaled_step),
            (torch.amp.GradScaler, "update", self._update_scale),
            (torch, "save", self._save),
        ]
        for owner, name, wrapper in hooks:
            self._hook(owner, [name], wrapper)
        self._hook_uses()
        self._hook_module_calls()
        enter = self.undo.enter_context
        enter(register_module_module_registration_hook(self.modules.note_parent))
        enter(register_optimizer_step_pre_hook(self._step_hook(self._optimizer_will_step)))
        enter(register_optimizer_step_post_hook(self._step_hook(self._optimizer_has_stepped)))
        enter(once_imported("torch._dynamo", self._run_eagerly))
        enter(once_imported("safetensors.torch", partial(self._hook, names=["save", "save_file"], wrapper=self._save)))
        enter(
            once_imported(
                "torch.distributed.checkpoint", partial(self._hook, names=["save", "async_save"], wrapper=self._save)
            )
        )
        self._follow_tracer()
        self.undo.callback(self._set_mode, False)

    def _hook_uses(self) -> None:
        self._hook(torch.Tensor, ["item", "tolist", "numpy", "__float__"], self.uses.convert)
        self._hook(torch.Tensor, ["__repr__", "__format__"], self.uses.format)

    def _hook_module_calls(self) -> None:
        call, local, tracer = getattr(torch.nn.Module, private.MODULE_CALL), self.local, self.tracer

        @wraps(call)
        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Dynamo must be able to inline this, and it is all that an unobserved module costs."""
            if torch.compiler.is_compiling() or (local.is_unobserved and not tracer.is_checking):
                return call(module, *args, **kwargs)
            return self._call_module(call, module, *args, **kwargs)

        setattr(torch.nn.Module, private.MODULE_CALL, call_module)
        self.undo.callback(setattr, torch.nn.Module, private.MODULE_CALL, call)

    def _step_hook(self, hook: Function) -> Function:
        return hook

    def _follow_tracer(self) -> None:
        """Even a mode that only passes ops on would double the time of a small step."""
        if self.local.follows_tracer and private.current_node() is None:
            self._set_mode(self.tracer.is_checking)

    def _set_mode(self, is_on: bool) -> None:
        if is_on != self.local.has_mode:
            self.local.has_mode = is_on
            private.DISPATCH_MODES.remove(self.screen)
            if is_on:
                private.DISPATCH_MODES.add(self.screen)

    def _stays_in_other_threads(self) -> bool:
        """Such a thread may never call anything that would switch the mode on again."""
        return True

    def _unobserved(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        before, self.local.is_unobserved = self.local.is_unobserved, True
        try:
            return function(*args, **kwargs)
        finally:
            self.local.is_unobserved = before

    def _hook(self, owner: Any, names: Sequence[str], wrapper: Function) -> None:
        for name in names:
            self.undo.enter_context(wrapped(owner, name, partial(self._if_ours, wrapper)))

    @contextmanager
    def in_new_thread(self) -> Iterator[None]:
        self._threads.add(thread := threading.get_ident())
        self.local.follows_tracer = not self._stays_in_other_threads()
        self._set_mode(not self.local.follows_tracer)
        try:
            yield
        finally:
            self._set_mode(False)
            self._threads.discard(thread)

    def look_into(self, value: Any) -> list[tuple[Found, bool]]:
        tensors = (tensor for _, tensor in values.named_tensors(value))
        return [(found, each.numel() > 1) for each in tensors for found in self.uses.suspects_in([each], "Python")]

    def adopt(self, value: Any, found: Found) -> None:
        if isinstance(value, torch.Tensor):
            with private.unobserved():
                self.blame.adopt(TorchValues(value), found)

    def as_model_call(self, method: Any) -> Any:
        if self.sites.calls or not isinstance(method.__self__, torch.nn.Module):
            return method
        return partial(self._call_module, method.__func__, method.__self__)

    def finish(self, *, is_whole: bool) -> None:
        self.state.check_state()
        self.state.check_survivors()
        if is_whole:
            self.state.check_gradients()
        self.updates.report()

    def behind(self, error: BaseException) -> list[Found] | None:
        found: list[Found] | None = vars(error).get(FOUND_IN_OPERANDS)
        return found and sorted(found, key=lambda each: -each.trail.priority)

    def _run_eagerly(self, dynamo: ModuleType) -> None:
        self.undo.enter_context(private.compiling_nothing(partial(self.tracer.missed, Unseen.COMPILED)))

    def _is_ours(self) -> bool:
        """The hooks are global. The mode is in the threads that we have seen begin, and in autograd's own."""
        return threading.get_ident() in self._threads or private.current_node() is not None

    def _if_ours(self, wrapper: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._is_ours() and not private.is_capturing():
            return wrapper(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _call_module(self, call: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if private.is_capturing():
            return call(module, *args, **kwargs)
        if not self._is_ours():
            self.tracer.missed(Unseen.THREAD)
            return call(module, *args, **kwargs)
        calls = self.sites.calls
        is_outermost = not calls and private.current_node() is None
        if module not in self.modules.names:
            self.state.check_model(self.modules.name(module))
        name = self.modules.names[module]
        if is_outermost:
            self._end_failed_updates()
            self._note_model_call(module, name.number)
            if not self.tracer.is_checking:
                return self._unobserved(call, module, *args, **kwargs)
            self.state.check_state()
            self._note_batch([*args, *kwargs.values()])
        caller = self.sites.here(2)
        calls.append(Site(caller.user, caller.library, name.path))
        try:
            result = call(module, *args, **kwargs)
        finally:
            calls.pop()
        if self.tracer.wants_outputs and not name.is_wrapper and private.current_node() is None:
            with private.unobserved():
                self.tracer.module_finished(name.number, name.path, outputs_of(result, self.blame))
        if is_outermost:
            self.state.check_state()
            where = Where.OUTPUT if self._is_evaluating(module) else Where.TRAINING_OUTPUT
            self.state.check(self._named_outputs(name.path, result), where)
        return result

    def _note_model_call(self, module: Any, number: int) -> None:
        if private.is_inferring() or not module.training:
            self.tracer.inference_began(number)
            self._follow_tracer()
        elif torch.is_grad_enabled():
            self.tracer.training_pass_began()

    def _named_outputs(self, path: str, result: Any) -> list[tuple[str, Any]]:
        return [(f"{path}:{key}" if key else path, tensor) for key, tensor in values.named_tensors(result)]

    def _note_batch(self, given: Sequence[Any]) -> None:
        """The first tensor that a model is given has the batch along its first axis."""
        first = next((tensor for _, tensor in values.named_tensors(given)), None)
        is_batch = first is not None and not first.is_nested and first.ndim > 1
        self.blame.batch_size = first.shape[0] if first is not None and is_batch else self.blame.batch_size

    def _is_evaluating(self, model: Any) -> bool:
        """Eval mode alone says little, since pretrained models come in it and are trained so."""
        if model.training:
            self._trained[model] = None
        return private.is_inferring() or (not model.training and model in self._trained)

    def _backward(self, backward: Function, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if private.current_node() is not None:  # A checkpoint's, within another.
            return backward(tensors, grad_tensors, *args, **kwargs)
        roots = list(tensors_in(tensors))
        if self._older_optimizers:
            self._find_optimizer(roots)
        self.state.check([("", root) for root in roots if grad_tensors is None or root.numel() == 1], Where.LOSS)
        self.state.check_state()
        nonfinite_count = self.blame.nonfinite_count
        if any(root.grad_fn for root in roots):  # A constant in the place of a bad loss teaches nothing.
            self.tracer.learning.backward_began(self.sites.here().user)
        result = backward(tensors, grad_tensors, *args, **kwargs)
        self.state.note_gradients(roots if self.blame.nonfinite_count > nonfinite_count else [])
        if spoiled := self.state.bad_gradient():
            self.tracer.learning.gradients_spoiled(spoiled)
        self.tracer.backward_ended()
        self._follow_tracer()
        return result

    def _grad(self, grad: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A library may reject a bad loss or gradient itself, as a sampler does with a proposal."""
        if private.current_node() is not None or self.sites.here().library:
            return grad(outputs, *args, **kwargs)
        self.state.check([("", root) for root in tensors_in(outputs) if root.numel() == 1], Where.LOSS)
        gradients = grad(outputs, *args, **kwargs)
        for found in self.uses.suspects_in(tensors_in(gradients), "grad"):
            self.tracer.doubt(self.tracer.sighting(found, Where.GRADIENT))
        return gradients

    def _find_optimizer(self, roots: list[Any]) -> None:
        """One from before the trace counts the steps only if this is its model."""
        leaves = set(map(id, leaves_of(roots)))
        groups = (group for each in self._older_optimizers for group in getattr(each, "param_groups", ()))
        if any(id(parameter) in leaves for group in groups for parameter in group["params"]):
            self.tracer.optimizer_made()
        self._older_optimizers = ByIdentity()

    def _make_optimizer(self, init: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self.tracer.optimizer_made()
        self._follow_tracer()

    def _optimizer_will_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._is_ours():
            self._begin_update(optimizer, private.frame_of_step())
            self.updates.began(optimizer)

    def _optimizer_has_stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_ours():
            self.updates.ended(optimizer)
            self._end_update(optimizer)

    def _begin_update(self, optimizer: Any, frame: FrameType) -> None:
        self._end_failed_updates()
        self.local.running.append(_Update(frame, id(optimizer)))
        self.sites.updates += 1
        if self.sites.updates == 1:  # Optimizers and scalers wrap each other.
            self.tracer.update_began(id(optimizer))
            self._follow_tracer()

    def _end_update(self, optimizer: Any) -> None:
        if self.local.running:
            self._end_failed_updates()
            self._leave_update(optimizer)

    def _leave_update(self, optimizer: Any = None) -> None:
        update = self.local.running.pop()
        self.sites.updates -= 1
        self.state.check_state(optimizer)
        if not self.sites.updates:
            self.tracer.update_ended(update.optimizer)
            self._follow_tracer()

    def _end_failed_updates(self) -> None:
        """No hook runs after a step that raises, and a program may catch that and go on."""
        if self.local.running:
            running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
            while self.local.running and self.local.running[-1].frame not in running:
                self._leave_update()

    def _scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.blame.is_scaling = self.blame.is_scaled = scaler.is_enabled()
        try:
            return scale(scaler, *args, **kwargs)
        finally:
            self.blame.is_scaling = False

    def _scaled_step(self, step: Function, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips counts too."""
        self._begin_update(optimizer, sys._getframe())
        result = step(scaler, optimizer, *args, **kwargs)
        self._skipped_for = self.state.bad_gradient()
        self._end_update(optimizer)
        return result

    def _update_scale(self, update: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        with private.unobserved():
            before = scaler.get_scale()
        update(scaler, *args, **kwargs)
        if scaler.is_enabled() and self.tracer.is_checking:
            with private.unobserved():
                scale = scaler.get_scale()
            self.tracer.scaler_updated(scale, self._skipped_for if scale < before or not scale else None)

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Before it is written, perhaps over a good one."""
        self._check_checkpoint(args, kwargs)
        return save(*args, **kwargs)

    def _check_checkpoint(self, args: Any, kwargs: Any) -> None:
        saved = args[0] if args else [kwargs.get(key) for key in ("obj", "tensors", "state_dict")]
        self.state.check(values.named_tensors(saved, opened=set()), Where.CHECKPOINT)
