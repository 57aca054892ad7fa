"""ONNX: a graph in a protocol buffer, whose larger tensors may lie in files beside it."""

import re

from tensorcheck.formats.common.format import Format, Sample

_VERSION = rb"\x08[\x01-\x1f]"
_PRODUCER_OR_GRAPH = rb"(\x12[\0-\x7f][a-zA-Z][ -~]{2}|\x12\0\x1a|:[\x80-\xff]{0,4}[\0-\x7f][\n\x12*])"


def _is_onnx(sample: Sample) -> bool:
    """It has no signature, and begins with its version."""
    pattern = _VERSION if sample.name.endswith(".onnx") else _VERSION + _PRODUCER_OR_GRAPH
    return bool(re.match(pattern, sample.head))


FORMAT = Format(
    name="onnx",
    package=__name__,
    extensions=(".onnx",),
    is_file=_is_onnx,
    lost_in_conversion="the graph",
)
