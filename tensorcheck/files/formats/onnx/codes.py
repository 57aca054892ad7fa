"""Which inputs of which ops are quantized codes and their factors, from the schemas of ONNX and ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorcheck.core.dtypes import DType
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.formats.common.graphs import Use, UseFinder

_MAX_CONCATENATED = 1024


class QuantizedGraph(NamedTuple):
    """What the decoder needs of a graph that has codes. The file's `origin` lists these."""

    constants: Mapping[str, Tensor]  # By the names that its nodes use.
    users: UseFinder


class Factors(NamedTuple):
    """The positions of the inputs that give one input's codes their values."""

    scales: tuple[int, ...] = ()  # They are multiplied. With none, a later Mul applies the scale.
    zero: int | None = None
    axis: int = -1  # The axis that a vector of scales runs along, unless an attribute says otherwise.


def _followed_by_factors(*positions: int) -> dict[int, Factors | None]:
    return {position: Factors((position + 1,), position + 2) for position in positions}


def _undecoded(*positions: int) -> dict[int, Factors | None]:
    return dict.fromkeys(positions)


_UNARY = ("AveragePool", "GlobalAveragePool", "ReduceMean", "LeakyRelu", "Sigmoid", "Softmax")
# By op and the position of the codes. None stands for a layout that is not decoded.
CODES: dict[str, dict[int, Factors | None]] = {
    "DequantizeLinear": {0: Factors((1,), 2, axis=1)},
    "GatherBlockQuantized": {0: Factors((2,), 3, axis=1)},
    "MatMulNBits": {1: Factors((2,), 3)},
    "MatMulInteger": {0: Factors((), 2, axis=-2), 1: Factors((), 3)},
    "ConvInteger": {0: Factors((), 2), 1: Factors((), 3, axis=0)},
    "MatMulIntegerToFloat": {0: Factors((2,), 4, axis=-2), 1: Factors((3,), 5)},
    "DynamicQuantizeMatMul": _followed_by_factors(1),
    "QAttention": {0: Factors((3,), 6), 1: Factors((4,), 7)},
    "QLinearMatMul": {0: Factors((1,), 2, axis=-2), 3: Factors((4,), 5)},
    "QLinearConv": {0: Factors((1,), 2), 3: Factors((4,), 5, axis=0), 8: Factors((1, 4))},
    "QLinearConvTranspose": {0: Factors((1,), 2), 3: Factors((4,), 5, axis=1), 8: Factors((1, 4))},
    "QGemm": {**_followed_by_factors(0, 3), 6: Factors((1, 4))},
    "QEmbedLayerNormalization": {position: Factors((position + 6,), position + 11) for position in range(2, 7)},
    "QLinearConcat": _followed_by_factors(*range(2, 3 * _MAX_CONCATENATED, 3)),
    "QLinearWhere": _followed_by_factors(1, 4),
    "QLinearAdd": _followed_by_factors(0, 3),
    "QLinearMul": _followed_by_factors(0, 3),
    **{f"QLinear{op}": _followed_by_factors(0) for op in _UNARY},
    **dict.fromkeys(("DequantizeWithOrder", "ReduceSumInteger"), _undecoded(0)),
    **dict.fromkeys(("MatMulInteger16", "GemmFloat8"), _undecoded(0, 1)),
    **dict.fromkeys(("MatMulBnb4", "MatMulFpQ4"), _undecoded(1)),
    **dict.fromkeys(("MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight"), _undecoded(1)),
    "DynamicQuantizeLSTM": _undecoded(1, 2),
    "MatMulNBitsMlp": _undecoded(3, 6),
    "MatMulNBitsQkv": _undecoded(3, 6, 9),
    "MatMulNBitsQLoRA": _undecoded(1, 3, 5),
    "MulInteger": _undecoded(0, 2),
    "QMoE": _undecoded(2, 5, 8),
    "QOrderedAttention": _undecoded(0, 5, 6, 7),
    "QOrderedLongformerAttention": _undecoded(0, 2, 8),
    "QOrderedMatMul": _undecoded(0, 2, 6),
}


def can_hold_codes(dtype: DType) -> bool:
    """Whether quantized codes can have this dtype.

    The widest are those of a bias, in int32. Asking this first spares a plain model the search for each tensor's uses.
    """
    return dtype.bits <= (8 if dtype.inexact else 32) and dtype.name != "bool"


def takes_codes(use: Use) -> bool:
    return use.place in CODES.get(use.op, ())


def factors_among(op: str, inputs: Sequence[str]) -> Sequence[str]:
    """The inputs of a node that may be scales or zero points, those of its output too."""
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return inputs[1:]
    is_quantized = op.startswith("QLinear") or op == "QGemm"
    return [name for position, name in enumerate(inputs) if is_quantized and position not in CODES.get(op, ())]
