"""AMD Quark's layouts. They use the common tensor names, and only the configuration shows where they differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorcheck.core.source import Source
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.encodings.building_blocks import (
    QuantizedWeight,
    byte_table,
    factors_for,
    floats,
    is_wide_float,
    require,
    undo_awq_order,
)
from tensorcheck.files.encodings.model import Model
from tensorcheck.files.encodings.sources import Dequantized
from tensorcheck.files.formats.common.views import Mapped, Transposed

# For each type of integer codes that is decoded: the type that stores them, and the value of each bit pattern.
_INTEGERS = {
    "int4": ("int32", np.r_[0:8, -8:0]),
    "uint4": ("int32", np.r_[0:16]),
    "int8": ("int8", np.r_[0:128, -128:0]),
    "uint8": ("uint8", np.r_[0:256]),
}


def _weight_settings(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Every configured way of quantizing a weight in the model. One with quantized scales is a list of two."""
    layers = [config.get("global_quant_config") or {}]
    for key in ("layer_quant_config", "layer_type_quant_config"):
        layers += (config.get(key) or {}).values()
    for weight in filter(None, (layer.get("weight") for layer in layers)):
        yield from weight if isinstance(weight, list) else [weight]


def quark(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """Decodes Quark's grouped integers. Refuses what only looks like the common layout, and leaves the rest to it."""
    scale, zero = model.get(f"{codes.name}_scale"), model.get(f"{codes.name}_zero_point")
    if not scale or is_wide_float(codes) or model.scheme.method != "quark":
        return None
    settings = list(_weight_settings(model.quantization))
    if zero and len(scale.shape) == 2:
        return _transposed_groups(codes, scale, zero, settings, model)
    if scale.dtype.name == "uint8":  # With "mx" and e5m3, a scale's byte is not the usual power of two.
        require(all(each["dtype"] != "mx" for each in settings))
        require(all("e5m3" not in f"{each['dtype']} {each.get('scale_format')}" for each in settings))
    if len(scale.shape) == 1 and scale.size > 1:  # In a square weight, scales of the columns would fit the rows too.
        require(all(each["ch_axis"] == 0 for each in settings if each["qscheme"] == "per_channel"))
    return None


def _transposed_groups(
    codes: Tensor, scale: Tensor, zero: Tensor, settings: list[Mapping[str, Any]], model: Model
) -> QuantizedWeight:
    """Integers in groups, stored transposed: the codes, scales and zero points have a column for each output."""
    kinds = {
        (each["dtype"], each["qscheme"], each["ch_axis"] in (1, -1))
        for each in settings
        if each["dtype"] in _INTEGERS and _INTEGERS[each["dtype"]][0] == codes.dtype.name
        if each["qscheme"] not in ("per_tensor", "per_channel")
    }
    require(len(kinds) == 1)
    kind, grouping, is_along_inputs = kinds.pop()
    require(grouping == "per_group" and is_along_inputs and not model.get(f"{codes.name}_scale_2"))
    table, itemsize, outputs = byte_table(_INTEGERS[kind][1]), codes.dtype.storage.itemsize, scale.shape[1]
    require(len(codes.shape) == 2 and codes.shape[1] * itemsize * table.shape[1] == outputs)
    require(zero.dtype is codes.dtype and zero.shape == (scale.shape[0], codes.shape[1]))
    require(scale.dtype.kind == "float")
    stored: list[Source] = [codes.source, zero.source]
    if kind.endswith("4") and model.quantization["export"]["pack_method"] == "reorder":
        stored = [Mapped(source, undo_awq_order) for source in stored]
    factors = factors_for((codes.shape[0], outputs), floats(scale), Dequantized(stored[1], itemsize, table, outputs))
    source = Transposed(Dequantized(stored[0], itemsize, table, outputs, factors))
    return QuantizedWeight(codes.name, f"Quark {kind}", source, [scale], [zero])
