"""Clips and casts of arrays. They run the commands' own steps, over memory."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcheck.api.sparse import IndexedSlices, Repeats, SparseTensor
from tensorcheck.core.dtypes import Array, DType, from_numpy, parse_dtype
from tensorcheck.core.errors import NumericsError, UsageError
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import TensorFile
from tensorcheck.formats import memory
from tensorcheck.formats.common.sinks import ArraySink
from tensorcheck.jobs.pipeline.flow import Flow
from tensorcheck.jobs.pipeline.groups import Group
from tensorcheck.jobs.pipeline.results import NormsClipped, StepResult
from tensorcheck.jobs.pipeline.schedule import Pipeline, Stopped
from tensorcheck.jobs.pipeline.step import Settings, Step
from tensorcheck.jobs.pipeline.steps.cast import Cast
from tensorcheck.jobs.pipeline.steps.clip_norm import ClipNorm
from tensorcheck.jobs.pipeline.steps.clip_value import ClipValue
from tensorcheck.measure.engine import Engine
from tensorcheck.numerics.cast import OVERFLOW_POLICIES

_SPARSE = (IndexedSlices, SparseTensor)


def clip_by_value(x: Any, lo: Any, hi: Any) -> Any:
    """Clamps each value to [lo, hi]. NaN passes through. The bounds may be arrays that broadcast to `x`."""
    if isinstance(x, _SPARSE) and (repeats := Repeats(x)).exist:
        values = _values_of(x, clipping=True)
        sums = repeats.sums(cast(values, "complex128" if np.iscomplexobj(values) else "float64"))
        x = repeats.merged(cast(sums, values.dtype, "saturate"))
    return _apply(ClipValue(_bound(lo), _bound(hi)), {"x": x})[0]["x"]


def clip_by_norm(x: Any, bound: Any, axes: int | Sequence[int] | None = None) -> Any:
    """Scales `x`, or each of its slices along `axes`, down to an L2 norm. NaN or Inf raises NumericsError."""
    listed = None if axes is None else np.ravel(axes).tolist()
    if listed is not None and (isinstance(x, SparseTensor) or not all(type(axis) is int for axis in listed)):
        raise UsageError("axes must be integers, and a SparseTensor takes none")
    return _apply(ClipNorm("norm", _bound(bound), listed), {"x": x})[0]["x"]


def clip_by_average_norm(x: Any, bound: Any) -> Any:
    """Scales `x` until its L2 norm over its number of elements is at most `bound`."""
    return _apply(ClipNorm("average norm", _bound(bound)), {"x": x})[0]["x"]


def clip_by_global_norm(xs: Any, bound: Any) -> tuple[Any, float]:
    """Scales all of a sequence or a mapping by one factor. Returns them, with Nones in place, and the norm before."""
    items = _named(xs)
    results, clipped = _apply(ClipNorm("global norm", _bound(bound)), items)
    norm = float(clipped.norm or 0) if isinstance(clipped, NormsClipped) else 0.0
    return dict(zip(xs, results.values(), strict=True)) if isinstance(xs, Mapping) else list(results.values()), norm


def global_norm(xs: Any) -> float:
    """The L2 norm of all float and complex values together. It is NaN or Inf if one of them is."""
    flows = [flow for flow in _flows(_named(xs), clipping=True).values() if flow.dtype.inexact]
    group, pipeline = Group(flows, np.asarray(math.inf)), Pipeline(flows, Settings(), Engine())
    pipeline.settle([*group.questions, *(flow.measurement for flow in flows)])
    if bad := [stats for stats in map(pipeline.readings.stats, flows) if stats.nonfinite]:
        return math.nan if any(stats.nan for stats in bad) else math.inf
    return float(group.norms(pipeline.readings).values) if flows else 0.0


def cast(x: Any, dtype: Any, overflow: str = "error") -> Any:
    """Rounds once into `dtype`. A value out of its range raises NumericsError, unless "saturate" or "raw"."""
    if overflow not in OVERFLOW_POLICIES:
        raise UsageError(f"overflow must be 'error', 'saturate' or 'raw', not {overflow!r}")
    return _apply(Cast(_target(dtype, _values_of(x, clipping=False)), overflow), {"x": x})[0]["x"]  # type: ignore[arg-type]


def _target(dtype: Any, values: Array) -> DType:
    try:
        if isinstance(dtype, str) or type(dtype).__module__ == "torch":
            return parse_dtype(name := str(dtype).removeprefix("torch."))
        name = "string" if np.dtype(dtype).kind in "SUT" else np.dtype(dtype).name
        if dtype is not None and (known := from_numpy(np.dtype(dtype))):
            return known
        reason = "it is no type of number"
    except UsageError as error:
        reason = str(error)
    except TypeError:
        name, reason = repr(dtype), "it is no dtype"
    raise UsageError(f"Cast from {values.dtype} to {name} is not supported: {reason}")


def _bound(value: Any) -> Any:
    return memory.as_array(value) if hasattr(value, "detach") else value


def _named(xs: Any) -> dict[str, Any]:
    if isinstance(xs, Mapping):
        return {f"xs[{key!r}]": x for key, x in xs.items()}
    if hasattr(xs, "shape") or not isinstance(xs, Iterable):
        raise UsageError("xs must be a sequence or a mapping of arrays; put a single array in a list")
    return {f"xs[{position}]": x for position, x in enumerate(xs)}


def _values_of(x: Any, *, clipping: bool) -> Array:
    given = x.values if isinstance(x, _SPARSE) else x
    values = memory.as_array(given)
    # Whole numbers in a plain list are not meant as an integer tensor.
    return values.astype(float) if clipping and not hasattr(given, "dtype") and values.dtype.kind in "iu" else values


def _flows(items: Mapping[str, Any], *, clipping: bool) -> dict[str, Flow]:
    file, flows = TensorFile(memory.PATH, "memory"), {}
    for name, x in items.items():
        if x is None and name != "x":
            continue
        tensor = memory.tensor_of(name, _values_of(x, clipping=clipping))
        flows[name] = Flow.of(Selected(file, tensor, [tensor], opted_in=True))
        if clipping and isinstance(x, _SPARSE) and tensor.size:
            repeats = Repeats(x)
            flows[name] = replace(flows[name], dense_size=repeats.dense_size)
            if repeats.exist:
                flows[name] = replace(flows[name], stands_for=repeats.stand_in, tile=tensor.shape)
    return flows


def _apply(step: Step, items: Mapping[str, Any]) -> tuple[dict[str, Any], StepResult | None]:
    clipping = not isinstance(step, Cast)
    flows = _flows(items, clipping=clipping)
    if whole := [name for name, flow in flows.items() if clipping and not flow.dtype.inexact]:
        warnings.warn(f"{', '.join(whole)}: integer and bool arrays are not clipped", stacklevel=3)
    pipeline = Pipeline(list(flows.values()), Settings(), Engine())
    try:
        pipeline.plan([step] if len(whole) < len(flows) else [])
        arrays = {flow: np.empty(flow.tensor.shape, flow.dtype.storage) for flow in pipeline.flows}
        sinks = {flow.tensor: ArraySink(array) for flow, array in arrays.items()}
        pipeline.readings.write(pipeline.flows, sinks, pipeline.questions, "")
        pipeline.settle()
    except Stopped:
        failure = next(finding for finding in pipeline.findings if finding.severity == "error")
        hint = ". Pass overflow='saturate' or 'raw' to allow that" if failure.rule == "overflow" else ""
        raise NumericsError(f"{failure.tensor}: {failure.message}{hint}") from None
    results = dict(items)
    for flow, array in arrays.items():
        values, given = array.view(flow.dtype.to_numpy()), items[flow.name]
        results[flow.name] = replace(given, values=values) if isinstance(given, _SPARSE) else values
    return results, pipeline.outcomes[step].result if step in pipeline.outcomes else None
