"""What trace reports."""

import linecache
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tensorcheck.core.findings import Severity
from tensorcheck.features.trace import rules
from tensorcheck.features.trace.remedies import remedy_for
from tensorcheck.tracing.events import Kind, Phase, Place, Site, Traced
from tensorcheck.tracing.sites import place_of

_NEIGHBOURS = 2


class SourceLine(NamedTuple):
    line: int
    text: str


class Code(NamedTuple):
    file: str
    line: int
    source: Sequence[SourceLine]


class Stop(NamedTuple):
    """A place on the way from the origin to the harm."""

    phase: Phase | None
    op: str
    kind: Kind
    file: str | None
    line: int | None
    module: str | None
    step: int
    omitted: int  # How many stops are left out before this one.


class Origin(NamedTuple):
    phase: Phase
    op: str
    kind: Kind
    file: str | None
    line: int | None
    module: str | None
    step: int
    severity: Severity
    cause: str
    call: str
    index_: Sequence[int]
    bad: int
    size: int
    dtype: str
    source: Sequence[SourceLine]
    library: Code | None
    mask: Stop | None
    path: Sequence[Stop]  # The last says what it did.
    outcome: str
    remedy: str | None
    called: str | None = None  # The function that the line calls, if `op` is only a part of it.
    iteration: Sequence[int] | None = None  # Of the compiled loops around it, outermost first.
    sample: int | None = None  # Its index in the batch.
    rank: int | None = None  # The one on which it was born.


class Range(NamedTuple):
    module: str
    absmax: float
    overflows: Sequence[str]


class Trace(NamedTuple):
    origin: Origin | None
    origins: Sequence[Origin]
    fits: Sequence[str]
    ranges: Sequence[Range]
    steps: int
    ops: int
    rank: int | None
    written: Sequence[str]
    replay: Literal["reproduced", "clean", "impossible"] | None = None  # With --guard, of the step that failed.


def _source(place: Place | None) -> list[SourceLine]:
    if place is None:
        return []
    numbers = range(max(1, place.line - _NEIGHBOURS), place.line + _NEIGHBOURS + 1)
    lines = [(number, linecache.getline(place.file, number)) for number in numbers]
    return [SourceLine(number, text.rstrip().expandtabs()) for number, text in lines if text]


def origin_of(traced: Traced, folder: str) -> Origin:
    """Files are named from `folder`, in which the program began."""
    sighting, trail, birth = traced.sighting, traced.sighting.trail, traced.sighting.trail.birth

    def stop(phase: Phase | None, op: str, kind: Kind, site: Site, step: int, omitted: int = 0) -> Stop:
        return Stop(phase, op, kind, *place_of(site, folder), site.module, step, omitted)

    path = [stop(*hop, trail.omitted if position == trail.gap else 0) for position, hop in enumerate(trail.hops)]
    path.append(stop(None, rules.outcome_of(sighting), sighting.kind, sighting.site, sighting.step))
    library, mask = birth.site.library if birth.site.user else None, birth.from_mask
    return Origin(
        phase=birth.phase,
        op=birth.op,
        kind=birth.kind,
        file=traced.file,
        line=traced.line,
        module=birth.site.module,
        step=traced.step,
        severity=traced.severity,
        cause=birth.cause.value,
        call=rules.call_of(birth),
        index_=birth.index_,
        bad=birth.bad,
        size=birth.size,
        dtype=birth.dtype,
        source=_source(birth.site.user or birth.site.library),
        library=library and Code(library.file, library.line, _source(library)),
        mask=mask and stop(mask.phase, mask.op, mask.kind, mask.site, mask.step),
        path=path,
        outcome=sighting.where.value,
        remedy=remedy.advice if (remedy := remedy_for(sighting)) else None,
        called=rules.enclosing_function(birth),
        iteration=birth.iteration or None,
        sample=trail.sample,
        rank=traced.rank,
    )
