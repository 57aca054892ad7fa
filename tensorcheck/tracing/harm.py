"""Which NaN and Inf do harm where they are seen, and which are what healthy programs make."""

from tensorcheck.core.dtypes import DTYPES
from tensorcheck.core.findings import Severity
from tensorcheck.tracing import births
from tensorcheck.tracing.events import Birth, Cause, Kind, Priority, Sighting, Trail, Where

# The program may test such a value after it got there, so these are judged when it has ended.
JUDGED_AT_EXIT = (Where.PYTHON, Where.PRINTED, Where.SAVED, Where.INTEGER)


def _is_meant(trail: Trail, kind: Kind) -> bool:
    """A mask, or a -Inf that is made or loaded before the model runs, as the log of a prior is."""
    birth = trail.birth
    if trail.is_mask:
        return True
    is_prepared = birth.cause is Cause.INPUT or (
        birth.cause is Cause.POLE and birth.phase == "forward" and not birth.site.module
    )
    return is_prepared and kind == birth.kind == "-inf" and not trail.is_computed_with


def _is_loaded_record(trail: Trail) -> bool:
    """A single Inf from a checkpoint, as a best loss or an observer's minimum begins."""
    birth = trail.birth
    return birth.cause is Cause.INPUT and birth.size == 1 and birth.kind != "nan" and not trail.is_computed_with


def severity_of(sighting: Sighting) -> Severity | None:
    """None for what healthy programs do."""
    trail, kind = sighting.trail, sighting.kind
    is_meant, is_placeholder = _is_meant(trail, kind), trail.birth.cause is Cause.LITERAL and not trail.is_computed_with
    match sighting.where:
        case Where.LOSS | Where.GRADIENT:
            is_harmless = trail.birth.scaled
        case Where.PARAMETER:
            is_harmless = trail.is_unread or (is_meant and kind == "-inf")
        case Where.BUFFER | Where.OPTIMIZER | Where.CHECKPOINT:
            is_harmless = trail.is_unread or is_meant or is_placeholder or _is_loaded_record(trail)
        case Where.OUTPUT | Where.TRAINING_OUTPUT:
            is_harmless = trail.is_unread or is_meant
        case Where.PYTHON:
            return "warning" if kind == "nan" and not (trail.birth.scaled or _is_gap(trail)) else None
        case Where.PRINTED | Where.SAVED | Where.INTEGER:
            return _severity_of_result(sighting)
        case _:
            is_harmless = False
    return None if is_harmless else "error"


def _is_gap(trail: Trail) -> bool:
    """A NaN that the program wrote as a literal, read from a file or got from pandas, and that no model has met."""
    return trail.priority < Priority.COMPUTED and not trail.is_computed_with


def _severity_of_result(sighting: Sighting) -> Severity | None:
    """For what is printed, saved or turned into an integer. The gradients that a loss scaler skips count as tested."""
    trail, birth = sighting.trail, sighting.trail.birth
    if birth.scaled or trail.priority is Priority.HARMLESS:
        return None
    is_infinite_loss = trail.is_computed_with and sighting.kind != "nan" and not sighting.is_in_array
    if trail.priority is Priority.GIVEN and not (trail.has_reached_gradient or is_infinite_loss):
        return "warning" if sighting.kind == "nan" and not _is_gap(trail) else None
    is_log_of_zero = births.is_log_of_zero(birth) and sighting.kind == "-inf"
    return "warning" if is_log_of_zero and sighting.is_in_array and sighting.where is not Where.INTEGER else "error"


def is_narrow_overflow(birth: Birth) -> bool:
    """The result may be finite and wrong, as when a norm divides by it."""
    is_narrow = birth.dtype in DTYPES and DTYPES[birth.dtype].narrow
    return birth.cause is Cause.OVERFLOW and birth.phase == "forward" and is_narrow and not birth.scaled
