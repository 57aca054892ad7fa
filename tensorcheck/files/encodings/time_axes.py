"""Finds the axis of a CF variable that is time, and whether the variable's values come from stations."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensorcheck.core.tensor import Tensor, TensorFile

TIME_LIKE_NAME = re.compile(r"(^|/)([^/]*time[^/]*|t|date|step)$", re.IGNORECASE)

# Stations and trajectories may end before the time axis does.
_STATION_DIMENSION = re.compile(r"(^|/)n?_?(stations?|traj(ector(y|ies))?)$", re.IGNORECASE)
_STATION_FEATURE = re.compile("point|time_?series|station|trajectory|profile", re.IGNORECASE)
_STATION_ROLES = ("timeseries_id", "trajectory_id", "profile_id")


def _attributes(tensor: Tensor | None) -> Mapping[str, Any]:
    return (tensor and tensor.attributes) or {}


def _holds_dates(coordinate: Tensor | None) -> bool:
    if coordinate and coordinate.clock:
        return coordinate.clock.epoch is not None
    return " since " in str(_attributes(coordinate).get("units"))


def _is_time(dimension: str, coordinate: Tensor | None) -> bool:
    attributes = _attributes(coordinate)
    names = posixpath.basename(dimension), attributes.get("standard_name")
    return _holds_dates(coordinate) or str(attributes.get("axis")) == "T" or "time" in (str(n).lower() for n in names)


def _is_lead_time(coordinate: Tensor | None) -> bool:
    attributes = _attributes(coordinate)
    is_span = bool(coordinate and coordinate.clock) or str(attributes.get("dtype")).startswith("timedelta64")
    return is_span or str(attributes.get("standard_name")) == "forecast_period"


class TimeAxes:
    def __init__(self, file: TensorFile) -> None:
        self._by_name = {tensor.name: tensor for tensor in file.tensors}
        ids = [each for each in file.tensors if str(_attributes(each).get("cf_role")) in _STATION_ROLES]
        self._station_dimensions = {name for each in ids for name in each.dimensions}
        self._has_only_stations = bool(_STATION_FEATURE.search(file.feature_type)) or not all(
            each.shape for each in ids
        )

    def mark(self, tensor: Tensor, auxiliaries: Sequence[Tensor]) -> None:
        """Picks an axis that is certainly time, or else the first whose name suggests it, such as `step`."""
        dimensions = tensor.dimensions[: len(tensor.shape)]
        if candidates := self._candidates(dimensions, auxiliaries):
            # A forecast has one starting time, and runs along its lead time.
            with_steps = (each for each in candidates if tensor.shape[each[0]] > 1)
            tensor.time_axis, tensor.times = next(with_steps, candidates[0])
            tensor.is_at_stations = self._has_only_stations or any(
                name in self._station_dimensions or _STATION_DIMENSION.search(name) for name in dimensions
            )
            tensor.has_true_time_axis = not tensor.is_at_stations
        else:
            suggested = (axis for axis, name in enumerate(dimensions) if TIME_LIKE_NAME.search(name))
            tensor.time_axis = next(suggested, tensor.time_axis)

    def _candidates(self, dimensions: Sequence[str], auxiliaries: Sequence[Tensor]) -> list[tuple[int, Tensor | None]]:
        """Each axis of time with its coordinate, the likeliest first."""
        own = [self._by_name.get(name) or self._by_name.get(name.replace("/", ".")) for name in dimensions]
        found = [(axis, each) for axis, each in enumerate(own) if _is_time(dimensions[axis], each)]
        if len(dimensions) > 2:  # With fewer, the dates are often those of separate observations.
            dated = [each for each in auxiliaries if len(each.dimensions) == 1 and _holds_dates(each)]
            found += [
                (dimensions.index(each.dimensions[0]), each) for each in dated if each.dimensions[0] in dimensions
            ]
            found += [(axis, each) for axis, each in enumerate(own) if _is_lead_time(each)]
        return found
