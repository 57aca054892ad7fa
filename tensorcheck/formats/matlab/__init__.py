"""MATLAB's formats 4 and 5, which it writes up to -v7. Version 7.3 is HDF5."""

from tensorcheck.formats.common.format import Format, Sample

_VERSION_5 = (b"\0\1IM", b"\1\0MI")
_VERSION_4_TYPES = {
    (1000 * is_big + 10 * precision + kind).to_bytes(4, "big" if is_big else "little")
    for is_big in (0, 1)
    for precision in range(6)
    for kind in range(3)
}


def _is_matlab(sample: Sample) -> bool:
    """Version 4 has no signature: it begins with the type of its first matrix, and the length of a name."""
    head = sample.head
    if head[124:128] in _VERSION_5 and 0 not in head[:4]:
        return True
    return sample.name.endswith(".mat") and head[:4] in _VERSION_4_TYPES and any(head[16:20])


FORMAT = Format(
    name="matlab",
    package=__name__,
    is_file=_is_matlab,
    lost_in_conversion="the nesting, and every value that is not a number",
)
