"""What gradcheck is asked to do, by the command or from Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from tensorcheck.arrays.autodiff.expression import Expression
from tensorcheck.core.errors import UsageError
from tensorcheck.features.gradcheck.results import Mode
from tensorcheck.inspection.input_specs import ArrayFlags
from tensorcheck.measure import Progress
from tensorcheck.policy.flags import check_limits

Function = Callable[..., Any] | str  # The command line gives a string, FILE.py:NAME, which the job imports.


@dataclass(frozen=True, kw_only=True)
class Request(ArrayFlags):
    """Names some built-in ops, an expression or the user's function. If it names none, all built-in ops are checked."""

    ops: Sequence[str] = ()
    expr: Expression | None = None
    fn: Function | None = None
    vjp: Function | None = None
    grad: Function | bool | None = None  # True if `fn` returns its gradient too, as with SciPy's jac=True.
    reference: Function | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    order: int | None = None
    mode: Mode | None = None
    framework: str | None = None
    device: str | None = None
    atol: float = 0.0
    rtol: float = 0.0
    listing: bool = False  # --list
    progress: Progress = field(default_factory=Progress)  # The job sets it to that of its runtime.

    def __post_init__(self) -> None:
        needs_inputs = self.expr is not None or self.fn is not None
        if bool(self.ops) + (self.expr is not None) + (self.fn is not None) > 1:
            raise UsageError("pass ops, --expr or --fn, but only one of them")
        function_flags = (self.vjp, self.grad, self.reference, self.kwargs, self.order, self.mode)
        if self.fn is None and (any(function_flags) or self.framework or self.device):
            raise UsageError("vjp, grad, reference, kwargs, order, mode, framework and device go with --fn, a function")
        if (bool(self.specs) or self.values is not None) != needs_inputs:
            raise UsageError("--input goes with --expr or --fn, which need at least one")
        if self.dtype and not self.dtype.inexact:
            raise UsageError(f"{self.dtype} has no gradients: pass a float or complex --dtype")
        if not isinstance(self.seed, Integral):
            raise UsageError("seed must be a whole number")
        check_limits(seed=self.seed, atol=self.atol, rtol=self.rtol)
        if self.order not in (None, 1, 2) or self.mode not in (None, "reverse", "forward"):
            raise UsageError('order must be 1 or 2, and mode "reverse" or "forward"')
        if self.vjp and self.grad:
            raise UsageError("pass vjp or grad, but not both")
        if self.has_user_gradient and (self.order == 2 or self.mode == "forward"):
            raise UsageError("order 2 and forward mode need PyTorch's or JAX's own autodiff, and not vjp or grad")

    @property
    def has_user_gradient(self) -> bool:
        return bool(self.vjp or self.grad)
