"""Gathers the facts about a measured tensor that the rules on values need."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from tensorcheck.arrays.numerics.stats import Stats
from tensorcheck.core.findings import Positions
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor
from tensorcheck.inspection.listing import entry_of
from tensorcheck.measure import Engine, Failure
from tensorcheck.measure.probes import Measured
from tensorcheck.policy import Policy
from tensorcheck.report.entries import TensorEntry

if TYPE_CHECKING:
    from tensorcheck.arrays.numerics.pattern import Location, Marks
    from tensorcheck.measure.absences import Absences
    from tensorcheck.measure.valid_range import OutOfRange

# When a NaN or Inf was found: in the file, by --check-numerics, by --check-each, by a norm clip, or in the output.
Stage = Literal["stored", "check", "after", "scale", "result"]


class BadScale(NamedTuple):
    """The scale that gives a quantized tensor its NaN or Inf."""

    name: str
    stats: Stats


class NonFinite(NamedTuple):
    """The NaN or Inf values of a tensor, and where they are."""

    selected: Selected
    stats: Stats
    kinds: tuple[str, ...]  # Which of "nan", "+inf" and "-inf" this is about.
    location: "Location"
    bad_scale: BadScale | None = None
    stage: Stage = "stored"
    step: str = ""  # The label of the pipeline step that found them.
    positions: Positions | None = None


class NanOutsideMask(NamedTuple):
    """The NaN values that --fixed-mask does not excuse, as they are not at every index of the first axis."""

    selected: Selected
    marks: "Marks"
    positions: Positions | None = None  # Of all the tensor's NaN, inside the mask too.


class JudgedGaps(NamedTuple):
    """What a tensor's declared gaps do over time. By default they come and go, or there are too few steps to tell."""

    is_mask: bool = False  # Whether they are the same at two steps or more, or equal such a mask of another variable.
    spread_from: str = ""  # If they spread, the time and place at which they began to.
    first: tuple[int, ...] | None = None  # The index of the first gap, if it is known.


class Examined(NamedTuple):
    """Everything that is known about a tensor's values."""

    each: Selected
    tensor: Tensor  # With the changes that a pipeline has made so far. `each.tensor` is the original.
    stats: Stats
    entries: Sequence[TensorEntry]  # One for each of its names. A tied tensor has several.
    nonfinite: NonFinite | None = None
    forbidden: NonFinite | None = None  # The kinds in `nonfinite` that the policy does not allow.
    outside_mask: NanOutsideMask | None = None
    # The last four need a further read, which is made only if the statistics show that they may matter.
    absences: "Absences | None" = None
    out_of_range: "OutOfRange | None" = None
    zero_scale_hides_codes: bool = False  # The stored codes differ, but a scale of zero gives them all one value.
    gaps: JudgedGaps = JudgedGaps()

    @property
    def evidence(self) -> Sequence[object]:
        """The results to pass to `judge`. A healthy tensor has none."""
        if not _may_break_a_rule(self.each.tensor, self.stats):
            return ()
        return [part for part in (self.outside_mask, self.forbidden, self) if part]


class MeasuredTensor(NamedTuple):
    """A tensor with the statistics of the first pass."""

    selected: Selected
    tensor: Tensor  # With the changes that a pipeline has made so far.
    measured: Measured


def examine(tensors: Sequence[MeasuredTensor], policy: Policy, engine: Engine) -> dict[Selected, Examined | Failure]:
    """Completes what is known about each tensor, by reading again those that may break a rule."""
    examined: Mapping[Selected, Examined | Failure] = {}
    if doubtful := [each for each in tensors if _may_break_a_rule(each.tensor, each.measured.stats)]:
        from tensorcheck.inspection.second_reads import read_again

        examined = read_again(doubtful, policy, engine)
    return {each.selected: examined.get(each.selected) or from_first_pass(each) for each in tensors}


def _may_break_a_rule(tensor: Tensor, stats: Stats) -> bool:
    """False for most tensors, which then cost no second read and no call of a rule."""
    may_lack_values = stats.missing or tensor.gaps or tensor.initial_fill
    return bool(stats.nonfinite or may_lack_values or tensor.attributes or tensor.is_scale or tensor.sparse_index)


def from_first_pass(item: MeasuredTensor) -> Examined:
    """What is known without a second read: the statistics, as a report's entry for each of the tensor's names."""
    selected, tensor, measured = item
    entries = [entry_of(tensor, measured)]
    for tied in selected.names[1:]:
        entries.append(entries[0]._replace(name=tied.name, shape=list(tied.stored.shape), same_as=tensor.name, by=None))
    return Examined(selected, tensor, measured.stats, entries)
