"""PyTorch's checkpoints: a zip archive of a pickle and storages, or the older stream of both."""

from tensorcheck.formats.common.format import Format

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def _is_legacy(head: bytes) -> bool:
    """Its first pickle is the magic number, in binary or in text."""
    return LEGACY_MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % LEGACY_MAGIC)


FORMAT = Format(
    name="pytorch",
    package=__name__,
    extensions=(".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar", ".ptl"),
    is_file=lambda sample: _is_legacy(sample.head) or sample.has_member("data.pkl"),
    writable=True,
    lost_in_conversion="the nesting, and every value that is not a tensor",
)
