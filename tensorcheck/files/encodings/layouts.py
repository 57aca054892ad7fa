"""The layouts in which quantization libraries store weights.

Each function takes a tensor that may hold codes. It returns the decoded weight, or None if the tensor is not in its
layout. It raises NotUnderstood if the names are those of its layout, but the types, shapes or settings are not.
"""

import json
import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from tensorcheck.core.dtypes import E8M0, Array
from tensorcheck.core.source import Source
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.encodings.building_blocks import (
    FP4,
    QuantizedWeight,
    as_scale,
    byte_table,
    byte_table_of_dtype,
    factors_for,
    floats,
    is_byte_float,
    is_wide_float,
    require,
    required,
    undo_awq_order,
)
from tensorcheck.files.encodings.model import Model, typical_value, values_of
from tensorcheck.files.encodings.quark import quark
from tensorcheck.files.encodings.sources import Dequantized, Factors
from tensorcheck.files.formats.common.views import Mapped, Reshaped, Transposed

# The quantization methods in which `weight_scale` is known to multiply the codes.
_METHODS_WITH_PLAIN_SCALES = (
    "",
    "compressed-tensors",
    "fp8",
    "mxfp8",
    "fbgemm_fp8",
    "modelopt",
    "quark",
    "w8a8_int8",
    "w8a8_fp8",
)
_TORCHAO_CLASSES = (
    "Float8Tensor",
    "Int8Tensor",
    "AffineQuantizedTensor/PlainAQTTensorImpl",
    "AffineQuantizedTensor/Float8AQTTensorImpl",
)
_WEIGHT_NAME = re.compile(r"weight|proj|kernel|(^|[./])w\d*$")
_NVFP4_GROUP = 16  # The values that share a scale in NVFP4.
_MX_GROUP = 32  # The same in MXFP4.
_MIN_MX_SCALE = 2.0**-30  # Far below any trained weight's. Bytes that would be smaller scales are something else.
_MAX_MX_SCALE = 2.0**10  # Far above any trained weight's, likewise.


def _scaled_bytes(codes: Tensor, name: str, scale: Tensor, zero: Tensor | None, model: Model) -> QuantizedWeight:
    """A weight of fp8 or int8 codes, with one scale for the tensor, for each channel or for each block."""
    require(codes.shape and (is_byte_float(codes) or codes.dtype.name == "int8"))
    groups, scale = model.get(f"{codes.name}_g_idx"), as_scale(scale)
    factors = factors_for(codes.shape, floats(scale), floats(zero) if zero else None, model.scheme, groups)
    source = Dequantized(codes.source, 1, byte_table_of_dtype(codes.dtype), codes.shape[-1], factors)
    return QuantizedWeight(name, f"scaled {codes.dtype}", source, [scale], [zero, groups])


def scaled(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """The common layout: `weight` beside `weight_scale` or `weight_scale_inv`, in fp8, int8 or packed fp4."""
    name = codes.name
    scale = model.get(f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale_weight")
    if not scale or is_wide_float(codes) or codes.dtype.bits > 32:
        return None
    if not (codes.dtype.inexact or model.scheme.method or _WEIGHT_NAME.search(name)):
        return None  # Integers beside a scale may be something else, such as an image.
    require(model.scheme.method in _METHODS_WITH_PLAIN_SCALES)
    zero = model.get(f"{name}_zero_point")
    require(model.scheme.method or not _needs_configuration(codes, scale, zero))
    if codes.dtype.name == "uint8":
        require(not zero)
        return _fp4(codes, name, scale, model)
    return _scaled_bytes(codes, name, scale, zero, model)


def _needs_configuration(codes: Tensor, scale: Tensor, zero: Tensor | None) -> bool:
    """Whether the tensor may be in a layout that uses the common names with another meaning."""
    if scale.dtype.name == "uint8":  # Quark also stores other kinds of scales as bytes.
        return not _MIN_MX_SCALE <= typical_value(as_scale(scale)) <= _MAX_MX_SCALE
    if scale.name.endswith("_inv"):  # Codes are larger than weights, so scales over 1 are likely GPTQModel's divisors.
        return typical_value(scale) > 1
    if zero and len(zero.shape) == len(codes.shape) == 2:  # Quark transposes a weight that has groups.
        return zero.shape[0] < codes.shape[0] and zero.shape[1] == codes.shape[1]
    return False


def gptqmodel_fp8(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """GPTQModel's fp8, whose `weight_scale_inv` divides the codes. In every other library it multiplies them."""
    scale = model.get(f"{codes.name}_scale_inv")
    if not scale or not is_byte_float(codes) or model.scheme.method != "fp8":
        return None
    if not (semantics := model.quantization.get("weight_scale_semantics")):
        return None
    require(semantics == "inverse" and len(codes.shape) == 2 and scale.dtype.kind == "float")
    factors = factors_for(codes.shape, Mapped(floats(scale), np.reciprocal), None, model.scheme)
    source = Dequantized(codes.source, 1, byte_table_of_dtype(codes.dtype), codes.shape[-1], factors)
    return QuantizedWeight(codes.name, f"scaled {codes.dtype}", source, [scale])


def _fp4(codes: Tensor, name: str, scale: Tensor, model: Model) -> QuantizedWeight:
    """Two fp4 codes in each byte. NVFP4 has fp8 scales and one overall scale. MXFP4's scales are powers of two."""
    require(codes.shape)
    shape, scale = (*codes.shape[:-1], 2 * codes.shape[-1]), as_scale(scale)
    group = _MX_GROUP if scale.dtype is E8M0 else _NVFP4_GROUP
    require(is_byte_float(scale) and scale.shape == (*shape[:-1], -(-shape[-1] // group)))
    scales, used = floats(scale), [scale]
    divisor, factor = model.get(f"{name}_global_scale"), model.get(f"{name}_scale_2")
    if overall := divisor or factor:
        require(overall.size == 1 and scale.dtype is not E8M0)
        scales = Mapped(
            scales, partial(_apply_scalar, np.divide if divisor else np.multiply, np.float32(values_of(overall)[0]))
        )
        used.append(overall)
    require(overall or scale.dtype is E8M0)
    source = Dequantized(
        codes.source, 1, byte_table_of_dtype(FP4), shape[-1], Factors((*[1] * (len(shape) - 1), group), scales)
    )
    return QuantizedWeight(name, "MXFP4" if scale.dtype is E8M0 else "NVFP4", source, used)


def _apply_scalar(function: Callable[[Array, np.float32], Array], number: np.float32, block: Array) -> Array:
    """function(block, number). Unlike a lambda, a partial of this can be pickled."""
    return function(block, number)


def compressed_tensors(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """The `weight_packed` of compressed-tensors: integers packed into int32, or fp4 packed into bytes."""
    name = codes.name.removesuffix("_packed")
    if name == codes.name or not (scale := model.get(f"{name}_scale")):
        return None
    require(model.scheme.method in ("", "compressed-tensors") and "marlin" not in model.scheme.variant)
    if codes.dtype.name == "uint8":
        return _fp4(codes, name, scale, model)
    stored_shape, zero, groups = (model.get(f"{name}_{part}") for part in ("shape", "zero_point", "g_idx"))
    require(codes.dtype.name == "int32" and codes.shape)
    shape = tuple(map(int, values_of(required(stored_shape))))
    require(shape and shape[:-1] == codes.shape[:-1])
    widths = [bits for bits in model.scheme.bits or range(1, 9) if -(-shape[-1] * bits // 32) == codes.shape[-1]]
    require(len(widths) == 1 and 8 % widths[0] == 0)
    table = byte_table(np.arange(2 ** widths[0]) - 2 ** (widths[0] - 1))
    zeros = floats(zero) if zero else None
    if zero and zero.dtype.name == "int32":  # Packed zero points share a word with those of the next rows.
        require(len(zero.shape) == len(shape) > 1 and zero.shape[-2] == -(-shape[-2] * widths[0] // 32))
        zeros = Transposed(Dequantized(Transposed(zero.source), 4, table, shape[-2]))
    factors = factors_for(shape, floats(as_scale(scale)), zeros, model.scheme, groups)
    source = Dequantized(codes.source, 4, table, shape[-1], factors)
    return QuantizedWeight(name, f"packed int{widths[0]}", source, [scale], [stored_shape, zero, groups])


def mx_blocks(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """The MXFP4 experts of gpt-oss, stored as `_blocks` and `_scales`. transformers holds their transpose."""
    stem = codes.name.removesuffix("blocks")
    scale = model.get(f"{stem}scales") if codes.name.endswith(("_blocks", ".blocks")) else None
    if not scale or codes.dtype.inexact:
        return None
    require(codes.dtype.name == "uint8" and len(codes.shape) > 2 and codes.shape == (*scale.shape, _MX_GROUP // 2))
    scale = as_scale(scale)
    require(scale.dtype is E8M0)
    rows = Reshaped(codes.source, (*scale.shape[:-1], scale.shape[-1] * codes.shape[-1]))
    factors = Factors((*[1] * (len(scale.shape) - 1), _MX_GROUP), floats(scale))
    source: Source = Dequantized(rows, 1, byte_table_of_dtype(FP4), 2 * rows.shape[-1], factors)
    return QuantizedWeight(
        stem[:-1],
        "MXFP4",
        Transposed(source) if codes.name.endswith("_blocks") and len(rows.shape) == 3 else source,
        [scale],
    )


def gptq_or_awq(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """GPTQ and AWQ. Both store the transposed weight. GPTQ packs its codes along the inputs, AWQ along the outputs."""
    if codes.name.rpartition(".")[2] != "qweight":
        return None
    stem, method, variant = codes.name.removesuffix("qweight"), model.scheme.method, model.scheme.variant
    scale, zero, groups = (
        required(model.get(f"{stem}scales")),
        required(model.get(f"{stem}qzeros")),
        model.get(f"{stem}g_idx"),
    )
    require(codes.dtype.name == zero.dtype.name == "int32")
    require(
        len(codes.shape) == len(scale.shape) == len(zero.shape) == 2 and zero.shape[0] == scale.shape[0] and scale.size
    )
    outputs = scale.shape[1]
    bits, rest = divmod(32 * zero.shape[1], outputs)
    require(not rest and bits in (2, 4, 8) and scale.dtype.kind == "float")
    levels = np.arange(1 << bits)
    if codes.shape[1] == outputs:
        # GPTQ's first format stores each zero point minus one, and v2 does not. Only the configuration says which.
        require(method == "gptq" and variant in ("", "gptq", "gptq_v2"))
        shape = outputs, codes.shape[0] * 32 // bits
        zero_words = zero.source if variant == "gptq_v2" else Mapped(zero.source, partial(_plus_one_each, bits))
        zeros = Dequantized(zero_words, 4, byte_table(levels), outputs)
        factors = factors_for(shape, Transposed(floats(scale)), Transposed(zeros), model.scheme, groups)
        source: Source = Dequantized(Transposed(codes.source), 4, byte_table(levels), shape[1], factors)
        return QuantizedWeight(f"{stem}weight", f"GPTQ int{bits}", source, [scale], [zero, groups])
    require(method in ("", "awq") and variant in ("", "gemm") and bits == 4 and codes.shape[1] == zero.shape[1])
    # Under these names, Quark may write signed codes with zero points that are all 0, or codes in their plain order.
    settings = model.quantization
    require(settings.get("pack_method", "reorder") == "reorder" and settings.get("zero_point", True))
    require(method or typical_value(zero))
    zeros = Dequantized(Mapped(zero.source, undo_awq_order), 4, byte_table(levels), outputs)
    transposed = model.scheme._replace(blocks=frozenset(block[::-1] for block in model.scheme.blocks))
    factors = factors_for((codes.shape[0], outputs), floats(scale), zeros, transposed)
    source = Transposed(Dequantized(Mapped(codes.source, undo_awq_order), 4, byte_table(levels), outputs, factors))
    return QuantizedWeight(f"{stem}weight", "AWQ int4", source, [scale], [zero])


def _plus_one_each(bits: int, words: Array) -> Array:
    """Adds 1 to each zero point in a word. It adds to the whole word, as GPTQ's subtraction borrowed across fields."""
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return words.view(np.uint32) + np.uint32(ones)


def bitsandbytes_int8(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """LLM.int8: `SCB` has each row's largest magnitude, for which the code is 127."""
    stem = codes.name.removesuffix("weight")
    if codes.dtype.name != "int8" or stem == codes.name or not (scale := model.get(f"{stem}SCB")):
        return None
    order = model.get(f"{stem}weight_format")
    require(len(codes.shape) == 2 and scale.shape == codes.shape[:1] and not (order and values_of(order).any()))
    factors = factors_for(codes.shape, Mapped(floats(scale), partial(_apply_scalar, np.divide, np.float32(127))))
    source = Dequantized(codes.source, 1, byte_table_of_dtype(codes.dtype), codes.shape[-1], factors)
    return QuantizedWeight(codes.name, "bitsandbytes int8", source, [scale], [order])


def bitsandbytes_4bit(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """NF4 and FP4 of bitsandbytes: a flat run of codes in a tensor of any dtype, with the high half of a byte first.

    With double quantization, the scales in `absmax` are themselves 8-bit codes, with `nested_` parts of their own.
    """
    name = codes.name
    state = model.get(f"{name}.quant_state.bitsandbytes__nf4", f"{name}.quant_state.bitsandbytes__fp4")
    if not state:
        return None
    fields = json.loads(values_of(state).astype(np.uint8).tobytes())
    shape, block, itemsize = tuple(map(int, fields["shape"])), int(fields["blocksize"]), codes.dtype.storage.itemsize
    size = math.prod(shape)
    absmax, table = (required(model.get(f"{name}.{part}")) for part in ("absmax", "quant_map"))
    require(table.size == 16 and min(shape, default=1) > 0 and block > 0)
    require(codes.size == -(-size // (2 * itemsize)) and absmax.shape == (-(-size // block),))
    scales, used = floats(absmax), [absmax, table]
    if "nested_offset" in fields:
        outer, outer_table = (required(model.get(f"{name}.nested_{part}")) for part in ("absmax", "quant_map"))
        outer_block = int(fields["nested_blocksize"])
        require(outer_table.size == 256 and absmax.dtype.name == "uint8")
        require(outer_block > 0 and outer.shape == (-(-absmax.size // outer_block),))
        centered = Dequantized(
            absmax.source, 1, byte_table(values_of(outer_table)), absmax.size, Factors((outer_block,), floats(outer))
        )
        scales = Mapped(centered, partial(_apply_scalar, np.add, np.float32(fields["nested_offset"])))
        used = [outer, table, outer_table]
    require(used[0].dtype.kind == "float")
    pairs = byte_table(values_of(table), high_first=True)
    values = Dequantized(Reshaped(codes.source, (codes.size,)), itemsize, pairs, size, Factors((block,), scales))
    label = f"bitsandbytes {state.name[-3:].upper()}"
    return QuantizedWeight(name, label, Reshaped(values, shape), used, [state, absmax])


def torchao(codes: Tensor, model: Model) -> QuantizedWeight | None:
    """torchao's codes, named `weight.qdata` in a pickle and `_weight_qdata` in safetensors.

    Their class gives the layout.
    """
    ending = next((each for each in ("qdata", "int_data", "float8_data") if codes.name.endswith(each)), None)
    if not ending:
        return None
    stem = codes.name.removesuffix(ending)
    name, classes = stem[:-1], model.subclasses
    if stem.endswith("_"):
        module, _, last = name.rpartition(".")
        name = f"{module}.{last[1:]}"
    kind = classes.get(name, "")
    if name.endswith(".tensor_impl"):
        name = name.removesuffix(".tensor_impl")
        kind, name = f"{classes.get(name)}/{kind}", name.removesuffix(".original_weight_tensor")
    if not (scale := model.get(f"{stem}scale")):
        return None
    require(kind in _TORCHAO_CLASSES)
    return _scaled_bytes(codes, name, scale, model.get(f"{stem}zero_point"), model)


LAYOUTS = (
    *(bitsandbytes_4bit, bitsandbytes_int8, compressed_tensors, mx_blocks, gptq_or_awq, torchao),
    *(gptqmodel_fp8, quark, scaled),  # These use the same tensor names, so the most general comes last.
)
# These store every weight as a linear layer's, even if the original layer held it transposed.
LINEAR_LAYER_LAYOUTS = (bitsandbytes_4bit, bitsandbytes_int8, gptq_or_awq, gptqmodel_fp8)
