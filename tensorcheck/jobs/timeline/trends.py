"""Where a run's own record turns bad. Each function finds the first bad reading, and the level before it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorcheck.checks.runs import Quantity
from tensorcheck.core.dtypes import Array

_GROSS = 100
_SPIKE = 10  # A loss that recovers from so much speaks only against the checkpoint that was saved then.
_OVER_BEST, _SHARE_OF_FIRST = 0.3, 0.1  # What a loss must rise by: of its best level, and of its first value.
_SHORT, _SHORT_FACTOR = 4, 3  # Fewer readings than this must be so many times the level.
_WINDOW = 50
_SKIPS = 3  # A scaler skips the occasional step whose gradient is not finite.
_USUAL_SCALE, _COLLAPSED_SCALE, _USELESS_SCALE = 256, 1, 2**-10


class Turn(NamedTuple):
    at: int
    level: float
    is_lasting: bool = True


def _tail(is_bad: Array) -> int:
    """Where the bad readings begin that last to the end."""
    return int(np.flatnonzero(np.concatenate([[True], ~is_bad]))[-1])


def _smoothed(values: Array) -> Array:
    """A median of three drops lone spikes, and keeps edges where they are."""
    padded = np.concatenate([values[:1], values, values[-1:]])
    return np.asarray(np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0))


def _gross(values: Array) -> Iterator[Turn]:
    """Far above all that came before, or not finite. Even if it recovers, the model is another."""
    highest = np.maximum.accumulate(np.abs(values))
    is_bad = ~np.isfinite(values)
    is_bad[1:] |= (values[1:] >= _GROSS * highest[:-1]) & (values[1:] >= _SPIKE)
    if is_bad.any():
        at = int(is_bad.argmax())
        yield Turn(at, float(values[at - 1]) if at else np.nan)


def _loss(values: Array) -> Iterator[Turn]:
    yield from _gross(values)
    values = np.where(np.isfinite(values), values, np.inf)
    if values.size < 2 or not (values[0] < np.inf and values.min() >= 0 and values[0] > 0):
        return  # A loss of either sign has no best level to be held to.
    smooth = _smoothed(values)
    best = int(smooth.argmin())
    level, recent = float(smooth[best]), values[max(best - _WINDOW, 0) : best + 1]
    recent = recent[np.isfinite(recent)]
    noise = 2 * float(np.maximum(np.diff(recent), 0).mean()) if recent.size > 1 else 0  # Falls may be progress.
    margin = max(_OVER_BEST * level, _SHARE_OF_FIRST * values[0])
    at = _tail(smooth > level + margin + 2 * noise)
    if at < values.size and (values.size - at >= _SHORT or values[at:].max() >= _SHORT_FACTOR * (level + 3 * noise)):
        yield Turn(at, level)
    so_far = np.minimum.accumulate(np.concatenate([values[:1], smooth[:-1]]))
    for spike in np.flatnonzero(values[:at] >= _SPIKE * (so_far[:at] + 3 * noise) + _SHARE_OF_FIRST * values[0]):
        yield Turn(int(spike), float(so_far[spike]), is_lasting=False)


def _gradient_norm(values: Array) -> Iterator[Turn]:
    """A lone spike is what clipping is for."""
    finite = values[np.isfinite(values)]
    level = float(np.median(finite[: max(finite.size // 2, 1)])) if finite.size else np.nan
    at = _tail(~(values < _GROSS * max(level, float(finite[:_SKIPS].max(initial=0)), 1e-3)))
    if values.size - at >= (2 if np.isfinite(values[at:]).all() else _SKIPS):
        yield Turn(at, level)


def _loss_scale(values: Array) -> Iterator[Turn]:
    highest = np.maximum.accumulate(values)
    is_bad = ((values <= _COLLAPSED_SCALE) & (highest >= _USUAL_SCALE)) | ~(values >= _USELESS_SCALE)
    if is_bad.any():
        at = int(is_bad.argmax())
        while at > 2 and values[at - 1] * _USUAL_SCALE <= values[at - 2]:  # The first fall only finds the level.
            at -= 1
        yield Turn(at, float(values[at - 1]) if at else np.nan)


# A validation loss also rises when a model overfits.
TURNS: dict[Quantity, Callable[[Array], Iterator[Turn]]] = {
    "loss": _loss,
    "val_loss": _gross,
    "grad_norm": _gradient_norm,
    "loss_scale": _loss_scale,
}
