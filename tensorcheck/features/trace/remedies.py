"""Advice for the well-known causes of a NaN or Inf. It goes by the function that the user wrote, and not by an op
inside it. A test applies each remedy. Where no cure is known, there is no advice.
"""

from collections.abc import Callable
from typing import NamedTuple

from tensorcheck.tracing.events import Birth, Cause, Phase, Sighting, Where


class Remedy(NamedTuple):
    """Its conditions must all hold. One that is left out always does."""

    name: str
    advice: str
    functions: str = ""  # Separated by spaces.
    phase: Phase | None = None
    cause: Cause | None = None
    dtype: str = ""
    only_if: Callable[[Sighting], bool] | None = None

    def fits(self, sighting: Sighting) -> bool:
        birth = sighting.trail.birth
        return (
            (not self.functions or _function_written(birth) in self.functions.split())
            and self.phase in (None, birth.phase)
            and self.cause in (None, birth.cause)
            and self.dtype in ("", birth.dtype)
            and (self.only_if is None or self.only_if(sighting))
        )


def _function_written(birth: Birth) -> str:
    return (birth.site.called or birth.function).strip("_").removeprefix("linalg_")


def _was_in_the_weights(sighting: Sighting) -> bool:
    return sighting.where in (Where.PARAMETER, Where.BUFFER) and not sighting.trail.hops


def _is_made_of_a_mask(sighting: Sighting) -> bool:
    return sighting.trail.birth.from_mask is not None


def _is_softmax_of_a_mask(sighting: Sighting) -> bool:
    birth = sighting.trail.birth
    names = birth.function + birth.site.called
    return _is_made_of_a_mask(sighting) and any(each in names for each in ("softmax", "attention", "encoder_layer"))


def _is_hidden_by_where(sighting: Sighting) -> bool:
    """It spares the loss and comes back in the gradient, or the backward pass divides a masked gradient by 0."""
    birth = sighting.trail.birth
    if birth.phase == "forward":
        return any(hop.phase == "backward" for hop in sighting.trail.hops) and sighting.where is not Where.PRINTED
    if birth.phase != "backward":
        return False
    if birth.function == "pow":  # Then the forward pass had a NaN too.
        return birth.kind == "nan" and any(base.startswith("-") for base in birth.operands[:1])
    return birth.function == "div" and birth.operands[:1] in (["0.0"], ["-0.0"])


def _has_zero_operand(sighting: Sighting) -> bool:
    return not {"0.0", "-0.0", "0"}.isdisjoint(sighting.trail.birth.operands)


def _is_root_of_a_negative(sighting: Sighting) -> bool:
    return [operand.startswith("-") for operand in sighting.trail.birth.operands] == [True, False]


def _is_slope_at_zero(sighting: Sighting) -> bool:
    """The gradient of a power's exponent takes the log of the base, and no epsilon helps a negative one."""
    return sighting.trail.birth.cause is not Cause.OVERFLOW and sighting.trail.birth.function != "log"


def _has_no_values(sighting: Sighting) -> bool:
    return sighting.trail.birth.operands in ([], ["no values"])


def _is_in_training(sighting: Sighting) -> bool:
    return sighting.trail.birth.step > 0


def _is_in_xlogy(sighting: Sighting) -> bool:
    return "xlogy" in sighting.trail.birth.op.lower()


_DIVIDING = "div divide true_divide reciprocal rsqrt normalize"
_LOGS = "log log2 log10"
_ROOTS = "sqrt rsqrt pow power norm vector_norm std dist cdist hypot normalize"
_ARITHMETIC = "add subtract sub mul multiply matmul mm addmm dot square pow power integer_pow sum mse_loss dot_general"
_ARCS = "acos asin arccos arcsin"

# The first that fits is given.
REMEDIES = (
    Remedy("uninitialised", "The memory is read before it is written. Initialise it", cause=Cause.UNINITIALISED),
    Remedy(
        "bad weights",
        "The weights were bad when first seen. Scan the checkpoint, and load one that passes",
        cause=Cause.INPUT,
        only_if=_was_in_the_weights,
    ),
    Remedy("bad input", "The input is bad. Scan the data, and drop or fill those values", cause=Cause.INPUT),
    Remedy(
        "adam",
        "Adam's eps of 1e-8 is 0 in float16. Keep the weights in float32 and use autocast, or set eps=1e-4",
        "addcdiv fused_adam fused_adamw",
        phase="optimizer",
        dtype="float16",
    ),
    Remedy(
        "ctc",
        "An input's length is too short for its target, which needs a frame for each label and one more between equal"
        " labels. Downsample less, or drop such samples with zero_infinity=True",
        "ctc_loss",
        phase="forward",
        only_if=lambda sighting: sighting.trail.birth.kind == "+inf",
    ),
    Remedy(
        "eigh",
        "The gradient divides by the gap between each two eigenvalues, and two are equal. Use a Cholesky factor where"
        " one will do, or add distinct small numbers to the diagonal: a + diag(1e-4 * arange(n))",
        "eigh eig",
        phase="backward",
    ),
    Remedy(
        "kl_div of logs",
        "The target of kl_div has negative values. If they are log-probabilities, pass log_target=True",
        "kl_div",
        phase="forward",
        only_if=_is_in_xlogy,
    ),
    Remedy(
        "kl_div of zeros",
        "The target of kl_div has zeros, where its gradient is not defined. Detach the target",
        "kl_div",
        phase="backward",
        only_if=_is_in_xlogy,
    ),
    Remedy(
        "kl_div of a mask",
        "kl_div computes 0 * inf where the logits are masked. Mask them with -1e4 and not with -inf",
        "kl_div",
        only_if=_is_made_of_a_mask,
    ),
    Remedy(
        "arc's slope",
        "The derivative is infinite at -1 and 1. Clip to just inside: clip(x, -1 + 1e-6, 1 - 1e-6)",
        _ARCS,
        phase="backward",
    ),
    Remedy(
        "where",
        "where() and masks hide a bad value in the forward pass only, and backward multiplies it by 0."
        " Make the input safe first: f(where(ok, x, 1))",
        only_if=_is_hidden_by_where,
    ),
    Remedy(
        "masked row",
        "A row is fully masked. Leave one position open, or mask with finfo(dtype).min and not -inf",
        only_if=_is_softmax_of_a_mask,
    ),
    Remedy(
        "mask",
        "A mask's Inf is computed with, as in 0 * inf or inf - inf. Pick the values with where(), or mask with a large"
        " finite number",
        only_if=_is_made_of_a_mask,
    ),
    Remedy(
        "float16 overflow",
        "float16 ends at 65504. Compute this in float32, or run in bfloat16",
        cause=Cause.OVERFLOW,
        dtype="float16",
    ),
    Remedy(
        "float16 epsilon",
        "The operand is 0, and so is an epsilon under 6e-8 in float16. Compute this in float32, with an epsilon",
        f"{_DIVIDING} {_LOGS}",
        phase="forward",
        dtype="float16",
        only_if=_has_zero_operand,
    ),
    Remedy(
        "root's slope",
        "The derivative of a root or a norm is infinite at 0. Add an epsilon inside: sqrt(x + 1e-12)",
        _ROOTS,
        phase="backward",
        only_if=_is_slope_at_zero,
    ),
    Remedy(
        "arc",
        "The operand is outside [-1, 1], or at its edge. Clip to just inside: clip(x, -1 + 1e-6, 1 - 1e-6)",
        f"{_ARCS} atanh arctanh erfinv erf_inv",
    ),
    Remedy(
        "probability",
        "The probability is 0, 1 or beyond. Clip to just inside: clip(p, 1e-6, 1 - 1e-6)",
        "ppf isf ndtri logit",
    ),
    Remedy("root", "The operand is negative. Clip it: sqrt(clip(x, 0, None))", "sqrt", phase="forward"),
    Remedy(
        "power",
        "A negative base has no fractional power. Clip it: clip(x, 0, None) ** p",
        "pow power",
        phase="forward",
        cause=Cause.INVALID,
        only_if=_is_root_of_a_negative,
    ),
    Remedy(
        "log",
        "The operand is 0 or negative. Use log_softmax, logsigmoid or xlogy, or clip it: log(clip(x, 1e-12, None))",
        _LOGS,
        phase="forward",
    ),
    Remedy(
        "division",
        "The divisor is 0. Add an epsilon to it, or leave those values out",
        _DIVIDING,
        phase="forward",
        only_if=_has_zero_operand,
    ),
    Remedy(
        "exp",
        "exp overflows. Subtract the maximum first, or use logsumexp, softmax or softplus",
        "exp",
        cause=Cause.OVERFLOW,
    ),
    Remedy("empty mean", "There are no values to average. Skip an empty group", "mean", only_if=_has_no_values),
    Remedy(
        "one value",
        "One value has no sample variance. Skip such a group, or pass correction=0",
        "std var",
        phase="forward",
        cause=Cause.INVALID,
    ),
    Remedy(
        "ignored labels",
        "Every label is ignored, so the mean is 0/0. Skip such a batch",
        "cross_entropy nll_loss",
        only_if=lambda sighting: sighting.trail.birth.op.startswith("nll_loss"),
    ),
    Remedy(
        "constant",
        "A row or column is constant, so its spread is 0 and is divided by. Leave it out",
        "corrcoef pearsonr spearmanr zscore",
    ),
    Remedy(
        "singular",
        "The matrix is singular. Remove the unknowns that no equation holds, or add a small number to the diagonal",
        "spsolve",
    ),
    Remedy(
        "cholesky",
        "The matrix is not positive definite at this precision. Add a small number to the diagonal",
        "cholesky",
        phase="forward",
    ),
    Remedy(
        "filter",
        "The filter is unstable. Design it with fs= and output='sos', and apply it with sosfilt",
        "lfilter filtfilt",
    ),
    Remedy(
        "empty segment",
        "An empty segment has no extreme, and gets an Inf. Replace it: where(isinf(x), 0, x)",
        "segment_max segment_min",
    ),
    Remedy(
        "learning rate",
        "The values have grown without bound. Lower the learning rate, clip the gradients, or scale the input",
        _ARITHMETIC,
        cause=Cause.OVERFLOW,
        only_if=_is_in_training,
    ),
    Remedy(
        "time step",
        "The values have grown without bound. If this is a step of a solver, make the step smaller",
        _ARITHMETIC,
        cause=Cause.OVERFLOW,
    ),
)


def remedy_for(sighting: Sighting) -> Remedy | None:
    return next((remedy for remedy in REMEDIES if remedy.fits(sighting)), None)
