"""TensorFlow: a checkpoint is an index and shards of values, and a SavedModel adds a graph."""

import re

from tensorcheck.formats.common.format import Format, Sample

SHARD = re.compile(r"\.data-\d{5}-of-\d{5}$")

_LENGTH = rb"[\x80-\xff]{0,4}[\0-\x7f]"
_NODE = rb"\n" + _LENGTH + rb"\n" + _LENGTH + rb"[!-~]+?\x12[\x01-\x40][A-Z]"  # With its name and its op.


def _is_tensorflow(sample: Sample) -> bool:
    name, head = sample.name, sample.head
    if name.endswith(".index"):
        return head.startswith(b"\0\0") and head[3:4] == b"\x08"  # The entry that counts the shards.
    if name.endswith(".pb"):
        return bool(re.match(rb"\x08\x01\x12|" + _NODE, head))
    if name.endswith(".meta"):
        return bool(re.match(rb"\n" + _LENGTH + rb"\x12" + _LENGTH + rb"\n", head))
    return bool(SHARD.search(name))


FORMAT = Format(
    name="tensorflow",
    package=__name__,
    is_file=_is_tensorflow,
    lost_in_conversion="the graph, and every value that is not a number",
)
