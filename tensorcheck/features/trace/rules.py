"""Rules for a traced program: which NaN and Inf do harm, and how to say where they came from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorcheck.core import findings, words
from tensorcheck.core.dtypes import DType
from tensorcheck.core.findings import Finding, Rule
from tensorcheck.policy import Policy, check
from tensorcheck.tracing.events import Birth, Cause, Kind, NoGradient, Sighting, Stalled, Traced, Where

KIND_NAMES: dict[Kind, str] = {"nan": "NaN", "+inf": "Inf", "-inf": "-Inf"}
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer"}


class Overflowing(NamedTuple):
    dtype: DType
    module: str  # The first.
    absmax: float
    step: int
    others: Sequence[str]


def call_of(birth: Birth) -> str:
    """As `log(0.0) at [3, 1]`."""
    has_op = birth.phase != "input" and birth.cause not in (Cause.UNKNOWN, Cause.RECEIVED)
    call = f"{birth.function}({', '.join(birth.operands)})" if has_op else KIND_NAMES[birth.kind]
    return f"{call} at {words.index(birth.index_)}" if birth.index_ else call


def enclosing_function(birth: Birth) -> str | None:
    """The function that the line calls, unless the op's name tells it."""
    called, op = (name.replace("_", "").lower() for name in (birth.site.called, birth.op))
    return None if op.startswith(called) else birth.site.called


def outcome_of(sighting: Sighting) -> str:
    name = sighting.name
    return {
        Where.LOSS: "reaches the loss",
        Where.PARAMETER: f"reaches the parameter {name}" if name else "reaches a parameter",
        Where.BUFFER: f"reaches the buffer {name}",
        Where.OPTIMIZER: f"reaches the optimizer's {name}",
        Where.CHECKPOINT: f"would be saved as {name}" if name else "would be saved",
        Where.OUTPUT: f"reaches the output of {name}",
        Where.GRADIENT: f"is left in the gradient of {name}" if name else "is left in a gradient",
        Where.SCALER: f"makes the loss scaler skip {name}",
        Where.EXCEPTION: f"ends the program with {name}",
        Where.PYTHON: f"leaves through {name}()",
        Where.NOWHERE: "is swallowed, so later values may be finite and wrong",
        Where.PRINTED: "is printed, and the program never tests it",
        Where.SAVED: f"is saved by {name}, and the program never tests it",
        Where.INTEGER: f"is turned into {name}, and the program never tests it",
        Where.WASTED_STEPS: f"keeps the run from learning: {name} were skipped, or lost their gradients",
    }[sighting.where]


HARM = Rule(
    "harm",
    findings.Kind.FACT,
    "A program's NaN or Inf reaches its loss, state, checkpoint or output, is printed, saved or made an integer "
    "with no test, or keeps it from learning",
)
ESCAPE = Rule(
    "escape",
    findings.Kind.GUESS,
    "A program's NaN only leaves as a number or wins an argmax, or stays in a gradient. Or a log of 0 is in an array "
    "that is printed or saved",
)
SWALLOWED = Rule("swallowed", findings.Kind.GUESS, "A 16-bit forward pass overflows, and no harm shows")
WOULD_OVERFLOW = Rule(
    "would-overflow", findings.Kind.FACT, "With `--fits`, a module's output is beyond the type's range"
)
STALLED = Rule(
    "stalled",
    findings.Kind.GUESS,
    "A 16-bit parameter loses 20% or more of its intended change to rounding, over 8 or more updates",
)
NO_GRADIENT = Rule(
    "no-gradient",
    findings.Kind.GUESS,
    "A parameter is in an optimizer, and has no gradient in any of 3 or more updates",
)


def _is_plain_arithmetic(traced: Traced) -> bool:
    """Whether nothing shows that the program has passes and steps. Then those words would only puzzle."""
    sighting, birth = traced.sighting, traced.sighting.trail.birth
    is_in_model = birth.phase != "forward" or birth.site.module or traced.step or sighting.step
    return not is_in_model and sighting.where in (Where.PRINTED, Where.SAVED, Where.INTEGER, Where.EXCEPTION)


def _when(traced: Traced) -> list[str]:
    trail = traced.sighting.trail
    parts = [] if _is_plain_arithmetic(traced) else [f"at step {traced.step}"]
    if trail.birth.iteration:
        parts.append(f"in iteration {', '.join(map(str, trail.birth.iteration))} of a compiled loop")
    if trail.sample is not None:
        parts.append(f"in sample {trail.sample} of the batch")
    return parts if traced.rank is None else [*parts, f"on rank {traced.rank}"]


@check(Traced)
def origin_of_nonfinite(traced: Traced, policy: Policy) -> Iterator[Finding]:
    birth = traced.sighting.trail.birth
    kind, module = KIND_NAMES[birth.kind], f" in module {birth.site.module}" if birth.site.module else ""
    if called := enclosing_function(birth):
        module = f" within {called}{module}"
    phase = "" if birth.phase == "input" or _is_plain_arithmetic(traced) else f", in {_PHASES[birth.phase]}"
    if birth.cause is Cause.RECEIVED:
        origin = f"{kind} comes through {birth.op} from a rank whose own report has the origin"
    elif birth.cause is Cause.UNKNOWN:
        origin = f"{kind} appears in {_PHASES[birth.phase]}{' or after it' * (birth.phase == 'optimizer')}"
    elif birth.phase == "input":
        origin = f"{kind} comes from outside ({birth.op}){module}"
    elif birth.cause is Cause.OVERFLOW:
        origin = f"{birth.op} overflows {birth.dtype}{module}{phase}"
    else:
        origin = f"{birth.op} makes {kind}{module}{phase}"
    count = f"{birth.bad:,} of {words.count(birth.size, 'value')}"
    message = f"{', '.join([origin, *_when(traced)])}: {call_of(birth)}, {count}. It {outcome_of(traced.sighting)}"
    warning = SWALLOWED if traced.sighting.where is Where.NOWHERE else ESCAPE
    rule = HARM if traced.severity == "error" else warning
    yield rule.finding(traced.file, None, message, line=traced.line)


@check(Overflowing)
def would_overflow(found: Overflowing, policy: Policy) -> Iterator[Finding]:
    limit = words.number(float(found.dtype.largest))
    message = f"the first output that would overflow {found.dtype}, at step {found.step}: it reaches "
    message += f"{words.number(found.absmax)}, and the limit is {limit}"
    if found.others:
        message += f". Then {words.listing(found.others, most=2)}"
    yield WOULD_OVERFLOW.finding(None, found.module, message)


@check(Stalled)
def stalled(found: Stalled, policy: Policy) -> Iterator[Finding]:
    message = (
        f"{found.lost:.0%} of its change is rounded away in {found.dtype}, over {found.updates} measured updates."
        " Keep the weights in float32 and use autocast, or use an optimizer with Kahan summation"
    )
    yield STALLED.finding(None, found.parameter, message)


@check(NoGradient)
def no_gradient(found: NoGradient, policy: Policy) -> Iterator[Finding]:
    message = f"it is in the optimizer, and had no gradient in any of {found.updates:,} updates"
    yield NO_GRADIENT.finding(None, found.parameter, f"{message}. The loss does not use it, or it is detached")
