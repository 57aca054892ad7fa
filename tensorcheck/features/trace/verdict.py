"""Makes one report of the journals of all of a program's processes."""

from collections.abc import Hashable, Iterator, Sequence

from tensorcheck.core import words
from tensorcheck.core.findings import failed
from tensorcheck.features.trace.journal import Journal
from tensorcheck.features.trace.request import fit_types
from tensorcheck.features.trace.results import Range, Trace, origin_of
from tensorcheck.features.trace.session import Settings
from tensorcheck.features.trace.view import VIEW
from tensorcheck.policy import build_report, judge
from tensorcheck.report import Report
from tensorcheck.tracing.events import Cause, Replayed, Traced, Unseen
from tensorcheck.tracing.sites import place_of
from tensorcheck.tracing.tracer import keep_origin

_NOT_CHECKED = {
    Unseen.THREAD: (
        "modules ran in a thread that began before the trace or before PyTorch was imported, so it was not traced"
    ),
    Unseen.PROCESS: (
        "the program ran a Python that could not be traced: one with -I, -E or -S, NumPy code after -c, or one older"
        " than 3.11"
    ),
    Unseen.FRAMEWORK: "the program computed with a framework that is not traced. Only NumPy, PyTorch and JAX are",
}
_NOTES = {
    Unseen.COMPILED: "Compiled regions were run eagerly, so rounding may differ, and the compiler's faults cannot show",
    Unseen.EARLIER_CODE: (
        "NumPy's and SciPy's operations are not seen in code that was compiled before the trace began, such as the"
        " block itself. Import that code inside the block, or run `tensorcheck trace`"
    ),
}


def origins_in(journals: Sequence[Journal], folder: str) -> list[Traced]:
    """The failures come first. A test in any process excuses a value in all."""
    tested = set().union(*(journal.tested for journal in journals))
    found = [each for journal in journals for each in journal.origins]
    found += [each for journal in journals for key, each in journal.doubts.items() if key not in tested]
    origins: dict[Hashable, Traced] = {}
    for traced in found:
        keep_origin(origins, _at_its_source(traced, journals, folder))
    return sorted(origins.values(), key=lambda each: (each.severity != "error", _is_received(each)))


def _is_received(traced: Traced) -> bool:
    return traced.sighting.trail.birth.cause is Cause.RECEIVED


def _at_its_source(traced: Traced, journals: Sequence[Journal], folder: str) -> Traced:
    """A rank that got its NaN through a collective does not know the origin. The rank that sent it does."""
    senders = (each for each in journals if each.rank != traced.rank and _is_received(traced))
    for journal in senders:
        sent = [each.sighting.trail for each in journal.origins] + [each.trail for each in journal.handed_over]
        for trail in (each for each in sent if each.birth.cause is not Cause.RECEIVED):
            file, line = place_of(trail.birth.site, folder)
            return Traced(
                traced.sighting._replace(trail=trail), traced.severity, trail.birth.step, file, line, journal.rank
            )
    return traced


def report_of(journals: Sequence[Journal], settings: Settings, endings: Sequence[str]) -> Report[Trace]:
    """`endings` say how main processes broke off."""
    policy, traced = settings.policy, origins_in(journals, settings.folder)
    measured = next((journal for journal in journals if journal.ranges), Journal(0, False))
    body = _body_of(journals, traced, measured.ranges, settings)
    unseen = set().union(*(journal.unseen for journal in journals))
    errors = [message for journal in journals for message in journal.errors]
    errors += [message for what, message in _NOT_CHECKED.items() if what in unseen]
    notes = [note for what, note in _NOTES.items() if what in unseen] + list(_notes_on(journals, body, settings))
    if any(each.severity == "error" and not policy.accepts(each) for each in judge(traced, policy)):
        notes = [ending[0].upper() + ending[1:] for ending in endings] + notes  # The harm is the verdict.
    elif endings:
        errors = [*endings, *errors]
    else:
        errors = errors or _why_nothing_was_checked(body, settings, unseen)
    idle = {(type(each), each.parameter): each for journal in journals for each in journal.idle}  # Ranks agree.
    inventory = [failed(None, None, message) for message in dict.fromkeys(errors)]
    findings = judge([*traced, *measured.overflowing, *idle.values()], policy)
    return build_report("trace", body, inventory, findings, notes, policy).shown_with(VIEW)


def _body_of(
    journals: Sequence[Journal], traced: Sequence[Traced], ranges: Sequence[Range], settings: Settings
) -> Trace:
    origins = [origin_of(each, settings.folder) for each in traced]
    mains = [journal for journal in journals if journal.is_main]
    return Trace(
        origin=next(iter(origins), None),
        origins=origins,
        fits=[dtype.name for dtype in fit_types(settings.request.fits)],
        ranges=ranges,
        steps=max((journal.steps for journal in journals), default=0),
        ops=sum(journal.ops for journal in journals),
        rank=mains[0].rank if len(mains) == 1 else None,
        written=[path for journal in journals for path in journal.written],
        replay=replayed.outcome if (replayed := _replay_of(journals)) else None,
    )


def _replay_of(journals: Sequence[Journal]) -> Replayed | None:
    """A rank that has only received the NaN cannot reproduce it."""
    replays = [journal.replayed for journal in journals if journal.replayed]
    return max(replays, key=lambda each: each.outcome == "reproduced", default=None)


def _why_nothing_was_checked(body: Trace, settings: Settings, unseen: set[Unseen]) -> list[str]:
    """For a program that ended well."""
    steps, first = settings.request.steps, settings.request.first_step
    if steps and steps.start > first and first + body.steps <= steps.start:
        return [f"the program ended after {words.count(body.steps, 'step')}, before step {steps.start}"]
    if not body.ops and settings.request.guard:
        return ["the program ran no PyTorch op. For NumPy and JAX, leave out --guard"]
    if not body.ops:
        advice = f". {_NOTES[Unseen.EARLIER_CODE]}" if Unseen.EARLIER_CODE in unseen else ""
        return [f"the program ran no PyTorch op, and none of NumPy or JAX that could be seen{advice}"]
    return ["no module returned floats, so there is nothing to fit"] if body.fits and not body.ranges else []


def _notes_on(journals: Sequence[Journal], body: Trace, settings: Settings) -> Iterator[str]:
    if (replayed := _replay_of(journals)) and replayed.outcome == "clean":
        yield (
            "The replay of the step was clean. The likely reasons are the compiler, a kernel or Python code that is not"
            " deterministic, and the hardware"
        )
    elif replayed and replayed.outcome == "impossible":
        yield f"The step could not be replayed: {replayed.obstacle}. Trace it with --steps in place of --guard"
    if skips := max((journal.skips for journal in journals), default=0):
        yield f"The loss scaler skipped {words.count(skips, 'step')}"
    steps, first = settings.request.steps, settings.request.first_step
    if steps and (steps.start > first or steps.stop < first + body.steps):
        yield f"Only steps {steps.start} to {max(steps.start, min(steps.stop, first + body.steps) - 1)} were checked"
    if (busy := sum(bool(journal.ops) for journal in journals)) > 1:
        yield f"{busy} processes were traced"
