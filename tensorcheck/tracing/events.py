"""The tracer's words for what a program shows of its NaN and Inf: births, trails and sightings."""

from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, IntEnum
from typing import Literal, NamedTuple, Protocol

from tensorcheck.core.dtypes import Array
from tensorcheck.core.findings import Severity

Phase = Literal["input", "forward", "backward", "optimizer"]
Kind = Literal["nan", "+inf", "-inf"]
KINDS: tuple[Kind, ...] = ("nan", "+inf", "-inf")

_FIRST_HOPS, _LAST_HOPS = 3, 2


class Place(NamedTuple):
    file: str
    line: int


class Site(NamedTuple):
    user: Place | None = None
    library: Place | None = None  # The innermost line, if that is neither the user's nor the framework's.
    module: str | None = None
    called: str = ""  # The framework's function that the line calls, where that may be made of several ops.


class Cause(Enum):
    UNINITIALISED = "uninitialised"
    LITERAL = "literal"  # The program asked for it, as in a mask.
    RECEIVED = "received"  # From another rank.
    INPUT = "input"
    OVERFLOW = "overflow"
    POLE = "pole"  # As log(0) and 1/0.
    INVALID = "invalid"  # As sqrt(-1) and 0/0.
    UNKNOWN = "unknown"  # The guard has found the value, and no replay shows its birth.


class Priority(IntEnum):
    """Where several trails meet, the one with the highest priority is blamed."""

    HARMLESS = 0  # A mask, or memory that has not been read yet.
    FROM_ANOTHER_RANK = 1
    GIVEN = 2  # An input, a literal or uninitialised memory, once it is computed with.
    COMPUTED = 3


class Birth(NamedTuple):
    phase: Phase
    op: str  # In a backward pass, the node of the graph.
    function: str  # What was computed, without the marks of a variant.
    operands: Sequence[str]  # Their values at `index`, or their shapes and ranges where no one value counts.
    kind: Kind
    cause: Cause
    site: Site
    step: int
    index_: tuple[int, ...]
    bad: int
    size: int
    dtype: str
    scaled: bool = False  # Whether a loss scaler may have caused it, on purpose.
    from_mask: "Birth | None" = None  # The mask that it was made of.
    is_expected: bool = False  # Whether the program has switched off NumPy's warning of it, as for the log of a prior.
    iteration: tuple[int, ...] = ()  # Of the compiled loops around it, outermost first.

    @property
    def identity(self) -> Hashable:
        """Equal when the same code does the same again."""
        return self.phase, self.op, self.site


class Hop(NamedTuple):
    phase: Phase
    op: str
    kind: Kind
    site: Site
    step: int


class Trail(NamedTuple):
    """How a value came to be. It keeps the two ends of its way, so that it never grows."""

    birth: Birth
    hops: tuple[Hop, ...] = ()
    omitted: int = 0
    is_computed_with: bool = False  # Whether it was computed with in a way that no mask or placeholder is.
    entered: int | None = None  # The step at which it first was inside a module.
    sample: int | None = None  # The index in the batch at which it first was.
    has_reached_gradient: bool = False

    def extended(self, hop: Hop, *, computes_with: bool) -> "Trail":
        hops, omitted = self.hops, self.omitted
        last = hops[-1] if hops else self.birth
        if (hop.op, hop.site, hop.kind) != (last.op, last.site, last.kind):
            hops = (*hops, hop)
        if len(hops) > _FIRST_HOPS + _LAST_HOPS:
            hops, omitted = (*hops[:_FIRST_HOPS], *hops[-_LAST_HOPS:]), omitted + 1
        entered = hop.step if self.entered is None and hop.site.module else self.entered
        in_gradient = self.has_reached_gradient or hop.phase == "backward"
        return Trail(
            self.birth, hops, omitted, self.is_computed_with or computes_with, entered, self.sample, in_gradient
        )

    @property
    def gap(self) -> int:
        """How many hops come before those that are omitted."""
        return _FIRST_HOPS if self.omitted else len(self.hops)

    @property
    def is_mask(self) -> bool:
        return self.birth.cause is Cause.LITERAL and self.birth.kind != "nan" and not self.is_computed_with

    @property
    def is_unread(self) -> bool:
        return self.birth.cause is Cause.UNINITIALISED and not self.is_computed_with

    @property
    def priority(self) -> Priority:
        if self.is_mask or self.is_unread:
            return Priority.HARMLESS
        if self.birth.cause is Cause.RECEIVED:
            return Priority.FROM_ANOTHER_RANK
        is_given = self.birth.cause in (Cause.UNINITIALISED, Cause.LITERAL, Cause.INPUT)
        return Priority.GIVEN if is_given else Priority.COMPUTED


class Found(NamedTuple):
    """One kind of NaN or Inf in a value."""

    kind: Kind
    trail: Trail


class Where(Enum):
    LOSS = "loss"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    OPTIMIZER = "optimizer"  # Its state.
    CHECKPOINT = "checkpoint"
    OUTPUT = "output"  # Of the outermost module, in inference.
    TRAINING_OUTPUT = "training-output"  # The same, while gradients are recorded.
    GRADIENT = "gradient"
    SCALER = "scaler"
    EXCEPTION = "exception"
    PYTHON = "python"  # A number, an array or a choice that leaves the framework.
    NOWHERE = "nowhere"
    PRINTED = "printed"
    SAVED = "saved"  # By anything but PyTorch's and safetensors' functions for checkpoints.
    INTEGER = "integer"
    WASTED_STEPS = "wasted-steps"  # They were skipped, or their gradients were replaced or clipped to nothing.


class Sighting(NamedTuple):
    """A value where it may do harm."""

    trail: Trail
    kind: Kind
    where: Where
    name: str
    site: Site
    step: int
    is_in_array: bool = False  # Whether it is one of several values.


class Unseen(Enum):
    THREAD = "thread"  # Modules ran in a thread that began before the trace, or before PyTorch was imported.
    PROCESS = "process"  # A Python that could not be traced has used a numerical library.
    FRAMEWORK = "framework"  # The program has computed with one that has no back end.
    COMPILED = "compiled"
    EARLIER_CODE = "earlier code"  # It was compiled before the trace began, so its NumPy operations have no hooks.


class Output(Protocol):
    """A tensor of floats that a module returned. It is valid only while the tracer is told of it."""

    @property
    def key(self) -> str:
        """Its place among several, and empty for the first."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def absmax(self) -> float:
        """Without masks. Infinite if it has overflowed already."""

    def blocks(self) -> Iterator[Array]:
        """Its values in C order, as float32 or wider, with masks as -Inf."""


class Traced(NamedTuple):
    sighting: Sighting
    severity: Severity
    step: int  # Of the origin.
    file: str | None
    line: int | None
    rank: int | None = None  # The one on which it was born.


class Replayed(NamedTuple):
    """What came of the guard's replay of the step that failed."""

    outcome: Literal["reproduced", "clean", "impossible"]
    obstacle: str = ""


class Stalled(NamedTuple):
    parameter: str
    dtype: str
    lost: float  # The share of its intended change.
    updates: int  # Those that were measured.


class NoGradient(NamedTuple):
    parameter: str
    updates: int
