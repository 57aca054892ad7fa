"""Decodes the quantized tensors of an ONNX graph. The nodes that use the codes say which scales belong to them."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tensorcheck.core.boxes import Shape, cells_per_axis
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Source
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.files.encodings import sources
from tensorcheck.files.encodings.building_blocks import (
    NotUnderstood,
    QuantizedWeight,
    byte_table,
    factors_for,
    floats,
    require,
    required,
)
from tensorcheck.files.encodings.model import NO_SCHEME, values_of
from tensorcheck.files.encodings.sources import Affine, Dequantized
from tensorcheck.files.formats.common.graphs import Node, UseFinder
from tensorcheck.files.formats.common.views import Mapped, Reshaped, Transposed
from tensorcheck.files.formats.onnx.codes import CODES, Factors, factors_among

_SUFFIX = re.compile(r"(_quantized|(_DQ)?_Q[248](_?G\d+)?)$")  # What ONNX Runtime's quantizers add to a name.
_DEFAULT_BITS, _DEFAULT_GATHER_BLOCK = 4, 128  # From the schemas.


def decode(file: TensorFile, constants: Mapping[str, Tensor], users: UseFinder) -> None:
    """Decodes one `QuantizedGraph` in place. Codes that cannot be decoded stay opaque."""
    graph, decoded = _Graph(constants, users), {}
    for name, codes in constants.items():
        try:
            weight = graph.weight(name) if codes.is_opaque and codes.size else None
        except (NotUnderstood, ReadError, LookupError, ValueError, ArithmeticError):
            continue
        if weight:
            codes.is_opaque, codes.encoding = False, None
            decoded[codes] = weight.in_place_of(codes)
            for part in filter(None, (*weight.scales, *weight.others)):
                part.role, part.is_scale = "encoding", part in weight.scales
                part.scaled_codes = codes if part.is_scale else None
    for name in (name for node in users.nodes for name in factors_among(node.op, node.inputs)):
        if name in constants and not (constants[name] in decoded or constants[name].is_opaque):
            constants[name].role = "encoding"
    file.tensors[:] = [decoded.get(tensor, tensor) for tensor in file.tensors]


class _Graph:
    def __init__(self, constants: Mapping[str, Tensor], users: UseFinder) -> None:
        self.constants, self.users = constants, users
        self.names = {tensor.name for tensor in constants.values()}
        self.producers = {output: node for node in users.nodes for output in node.outputs}

    def weight(self, name: str) -> QuantizedWeight:
        """Codes that several nodes use must have the same factors in all."""
        uses = [(node, at) for node, at in self.users.nodes_using(name) if at in CODES.get(node.op, ())]
        first, *others = (self._weight_for(name, node, position) for node, position in uses)
        require(all(self._have_same_factors(first, other) for other in others))
        return first

    def _have_same_factors(self, a: QuantizedWeight, b: QuantizedWeight) -> bool:
        pairs = zip((*a.scales, *a.others), (*b.scales, *b.others), strict=False)
        return len(a.scales) == len(b.scales) and all(
            x is y or (x and y and np.array_equal(values_of(x), values_of(y))) for x, y in pairs
        )

    def _weight_for(self, name: str, node: Node, position: int) -> QuantizedWeight:
        codes, factors, settings = self.constants[name], CODES[node.op][position], node.settings()
        if factors is None:
            raise NotUnderstood
        scales = [required(self._input(node, at)) for at in factors.scales] or [self._scale_after(node)]
        zero = self._input(node, factors.zero)
        # A Gather or a Transpose on the way has changed the axes.
        require(node.inputs[position] == name or all(each.size == 1 for each in filter(None, (*scales, zero))))
        parts, bits = [zero], codes.dtype.bits
        if node.op == "MatMulNBits" or (node.op == "GatherBlockQuantized" and codes.dtype.name == "uint8"):
            bits, parts = int(settings.get("bits", _DEFAULT_BITS)), [zero, self._input(node, 4)]
            source = _packed_weight(node.op, codes, scales[0], *parts, bits=bits, settings=settings)
        else:
            source = _affine_weight(node, position, codes, scales, zero, factors)
        plain_name = _SUFFIX.sub("", codes.name)
        label = f"ONNX {codes.dtype.name if bits == codes.dtype.bits else f'uint{bits}'}"
        return QuantizedWeight(codes.name if plain_name in self.names else plain_name, label, source, scales, parts)

    def _input(self, node: Node, position: int | None) -> Tensor | None:
        """None if the input is left out. One that the graph computes is not understood."""
        name = node.inputs[position] if position is not None and position < len(node.inputs) else ""
        return required(self._constant(name)) if name else None

    def _constant(self, name: str) -> Tensor | None:
        """Exporters store equal tensors once, and give the others their names through Identity."""
        for _ in self.producers:
            if name not in self.producers or self.producers[name].op != "Identity":
                break
            name = self.producers[name].inputs[0]
        return self.constants.get(name)

    def _scale_after(self, node: Node) -> Tensor:
        """An integer product is cast, and multiplied by the product of the activation's scale and the weight's."""
        users = list(self.users.nodes_using(node.outputs[0]))
        require(len(users) == 1 and users[0][0].op == "Mul")
        multiply, position = users[0]
        factor = multiply.inputs[1 - position]
        product = self.producers.get(factor)
        require(product and product.op == "Mul")
        found = list(filter(None, map(self._constant, product.inputs if product else ())))
        require(len(found) == 1)
        return found[0]


def _affine_weight(
    node: Node, position: int, codes: Tensor, scales: Sequence[Tensor], zero: Tensor | None, factors: Factors
) -> Source:
    settings, shape, axis, length = node.settings(), codes.shape, factors.axis, 0
    if node.op == "DequantizeLinear":
        axis, length = int(settings.get("axis", axis)), int(settings.get("block_size", 0))
    elif node.op == "GatherBlockQuantized":
        axis, length = int(settings.get("quantize_axis", axis)), int(settings.get("block_size", _DEFAULT_GATHER_BLOCK))
    elif node.op == "QGemm" and position == 3 and settings.get("transB"):
        axis = 0
    *of_activation, scale = scales
    require(all(each.size == 1 for each in of_activation))
    require(zero is None or zero.size == scale.size)
    block = _block_shape(shape, scale, axis, length)
    grid, source = cells_per_axis(shape, block), floats(scale)
    require(math.prod(grid) == scale.size)
    for each in of_activation:  # A bias is added to the integer product, and so has both scales.
        source = Mapped(source, partial(np.multiply, np.float32(values_of(each)[0] * settings.get("alpha", 1))))
    zeros = Reshaped(floats(zero), grid) if zero else None
    return Affine(codes.source, codes.dtype, sources.Factors(block, Reshaped(source, grid), zeros))


def _block_shape(shape: Shape, scale: Tensor, axis: int, length: int) -> Shape:
    """The values that share a scale: all, those at one index of an axis, or `length` of them along it."""
    if scale.size == 1:
        return shape
    block = [1] * len(shape) if length else list(shape)
    block[axis] = length or 1
    require(min(block) > 0)
    return tuple(block)


def _packed_weight(
    op: str,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    groups: Tensor | None,
    *,
    bits: int,
    settings: Mapping[str, float],
) -> Source:
    """Each row's codes are packed into bytes, lowest first. MatMulNBits stores the transpose of its weight."""
    require(bits in (2, 4, 8) and codes.dtype.name == "uint8" and not settings.get("weight_prepacked"))
    group = int(settings.get("block_size", _DEFAULT_GATHER_BLOCK))
    if op == "MatMulNBits":
        rows, length = int(settings["N"]), int(settings["K"])
    else:
        require(len(codes.shape) == 2 and settings.get("quantize_axis", 1) in (1, -1))
        rows, length = codes.shape[0], codes.shape[1] * 8 // bits
    require(min(rows, length, group) > 0)
    grid = rows, -(-length // group)
    require(scale.size == math.prod(grid))

    def unpacked(tensor: Tensor, width: int, lowest: int, factors: sources.Factors | None = None) -> Source:
        require(tensor.size % rows == 0 and tensor.size // rows * 8 >= width * bits)
        as_rows = Reshaped(tensor.source, (rows, tensor.size // rows))
        return Dequantized(as_rows, 1, byte_table(lowest + np.arange(1 << bits)), width, factors)

    zeros = None
    if zero:
        zeros = floats(zero) if zero.dtype.inexact else unpacked(zero, grid[1], 0)
    scheme = NO_SCHEME._replace(blocks=frozenset([(1, group)]))
    factors = factors_for((rows, length), Reshaped(floats(scale), grid), zeros, scheme, groups)
    weight = unpacked(codes, length, 0 if zero else -(1 << bits - 1), factors)
    return Transposed(weight) if op == "MatMulNBits" else weight
