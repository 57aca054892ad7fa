"""All that the tracer takes from PyTorch beyond its public interface."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType, MethodType
from typing import Any, NamedTuple

import torch

from tensorcheck.tracing.patches import wrapped
from tensorcheck.tracing.pytorch import unsupported

try:
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

    next_node_number = torch._C._autograd._get_sequence_nr
    current_node = torch._C._current_autograd_node
    modes_in_this_thread = torch._C._len_torch_dispatch_stack
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
    _records_tangents = torch._C._is_fwd_grad_enabled
    _no_modes, _no_overrides = torch._C._DisableTorchDispatch, torch._C.DisableTorchFunction
    _is_tracing, _mode_of = torch._C._is_tracing, torch._C._get_dispatch_mode
    _FAKE = torch._C._TorchDispatchModeKey.FAKE
    _unwrapped = torch._C._functorch.get_unwrapped
    _push_mode, _pop_mode = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
    _dispatch_mode_at = torch._C._get_dispatch_stack_at
    _function_stack = (
        torch._C._len_torch_function_stack,
        torch._C._get_function_stack_at,
        torch._C._push_on_torch_function_stack,
        torch._C._pop_torch_function_stack,
    )
    norms, is_alias, outside_of_compiled_code = torch._foreach_norm, torch._C._is_alias_of, torch._disable_dynamo
    _no_transforms = torch._C._DisableFuncTorch
    MODULE_CALL = torch.nn.Module._call_impl.__name__
except (ImportError, AttributeError) as error:
    raise unsupported(str(error)) from error

__all__ = ["DispatchMode"]

FOLDER = os.path.dirname(torch.__file__) + os.sep
ENGINE_CALL = "_engine_run_backward"
_OPTIMIZER_FILE = os.path.join(FOLDER, "optim", "optimizer.py")
RECOMPUTING_FILE = os.path.join(FOLDER, "utils", "checkpoint.py")

_Key = torch._C.DispatchKey
_LAZY_BITS = (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor)


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own ops, outside the dispatch mode."""
    with _no_modes(), _no_overrides(), _no_transforms(), torch.no_grad():
        yield


@contextmanager
def with_lazy_bits() -> Iterator[None]:
    """Below a mode they are switched off, and a kernel that conjugates a tensor would get it unconjugated."""
    with ExitStack() as stack:
        for key in _LAZY_BITS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


class ModeStack(NamedTuple):
    """One of a thread's stacks of modes. Ours lie below the program's, which so come and go undisturbed.

    A mode's own `with` also sets flags of the whole process, which threads would undo for each other.
    """

    size: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def listed(self) -> list[Any]:
        return [self.at(position) for position in range(self.size())]

    def add(self, mode: Any, position: int = 0) -> None:
        above = [self.pop() for _ in range(self.size() - position)]
        for each in (mode, *reversed(above)):
            self.push(each)

    def remove(self, mode: Any) -> int | None:
        """Returns its position, if it was there."""
        if mode not in (modes := self.listed()):
            return None
        position = modes.index(mode)
        for _ in modes[position:]:
            self.pop()
        for each in modes[position + 1 :]:
            self.push(each)
        return position


DISPATCH_MODES = ModeStack(modes_in_this_thread, _dispatch_mode_at, _push_mode, lambda: _pop_mode(None))
FUNCTION_MODES = ModeStack(*_function_stack)


def untransformed(tensor: Any) -> Any:
    """Inside vmap or grad of torch.func, a tensor only wraps the one that has the values."""
    while is_transformed(tensor):
        tensor = _unwrapped(tensor)
    return tensor


def is_inferring() -> bool:
    """A custom Function's forward, as in gradient checkpointing, has gradients off too, and tangents with them."""
    return bool(torch.is_inference_mode_enabled() or (not torch.is_grad_enabled() and _records_tangents()))


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def schema_of(func: Any) -> Any:
    """None for an op that takes functions, such as cond."""
    return getattr(func, "_schema", None)


def direct_call(func: Any) -> Any:
    return getattr(func, "_op", func)


def is_composite(func: Any) -> bool:
    return bool(func.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd))


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())


def is_updated_leaf(tensor: Any) -> bool:
    if tensor.is_inference() or not (tensor.is_leaf and tensor.requires_grad):
        return False
    return isinstance(tensor, torch.nn.Parameter) or bool(tensor._version)


def is_capturing() -> bool:
    """Whether ops are being recorded, as by jit.trace or export, and must meet none of ours."""
    return bool(_is_tracing() or _mode_of(_FAKE))


def stored_values(sparse: Any) -> Any:
    return sparse._values() if sparse.layout is torch.sparse_coo else sparse.values()


@contextmanager
def compiling_nothing(on_call: Callable[[], None]) -> Iterator[None]:
    """With the stance, fullgraph=True does not raise. The function below it runs at each compiled call."""
    from torch._dynamo import eval_frame

    def no_callback(choose: Any, callback: Any) -> None:
        if callback:
            on_call()

    with torch.compiler.set_stance("force_eager"), wrapped(eval_frame, "_callback_from_stance", no_callback):
        yield


def before_compiled_calls(hook: Callable[[], None]) -> AbstractContextManager[None]:
    from torch._dynamo import eval_frame

    def choose_callback(choose: Any, callback: Any) -> Any:
        if callback:
            hook()
        return choose(callback)

    return wrapped(eval_frame, "_callback_from_stance", choose_callback)


def eagerly() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def never_compile(*functions: Any, with_callees: bool = False) -> None:
    """Dynamo may still inline them into a function that it compiles."""
    from torch._dynamo import eval_frame

    for function in functions:
        if with_callees and hasattr(eval_frame, "FrameExecStrategy"):
            skip = eval_frame.FrameAction.SKIP
            eval_frame.set_code_exec_strategy(function.__code__, eval_frame.FrameExecStrategy(skip, skip))
        else:
            eval_frame.skip_code(function.__code__)


@contextmanager
def calling_custom_functions(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each `Function.apply` goes to `wrapper(apply, ...)`."""
    original = vars(torch.autograd.Function)["apply"]
    function = original.__func__

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(cls, *args, **kwargs)
        return wrapper(MethodType(function, cls), *args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)
    try:
        yield
    finally:
        torch.autograd.Function.apply = original


def frame_of_step() -> FrameType:
    """Within a hook of an optimizer: that of the call to `step`, which runs the hooks."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in frames if frame.f_code.co_filename == _OPTIMIZER_FILE)


def version_of(tensor: Any) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def base_of(tensor: Any) -> Any:
    return tensor._base


def map_registered(value: Any, kinds: Any, replace: Callable[[Any], Any]) -> Any:
    """For named tuples, and the containers that libraries have registered, such as the outputs of transformers."""
    return _pytree.tree_map(
        lambda leaf: replace(leaf) if isinstance(leaf, kinds) else leaf,
        value,
        is_leaf=lambda each: isinstance(each, kinds),
    )
