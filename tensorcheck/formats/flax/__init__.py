"""Flax's msgpack: nested maps, with arrays as extensions."""

import re

from tensorcheck.formats.common.format import Format, Sample

_ROOT = rb"[\x80-\x9f\xc7-\xc9\xd8\xdc-\xdf]"  # A map, a list or an extension.
_ARRAY = rb"[\x01\x03]\x93[\x90-\x9f].{0,40}?[\xa4-\xbf](b?float|u?int|complex|bool)"
_MAP_WITH_A_NAME = rb"([\x81-\x8f]|\xde..)[\xa1-\xbf][\w.-]"


def _is_flax(sample: Sample) -> bool:
    """Its older checkpoints have no extension."""
    if re.search(r"\.msgpack$|^checkpoint_\d+$", sample.name):
        return bool(re.match(_ROOT, sample.head))
    return bool(re.match(_MAP_WITH_A_NAME + rb".*?" + _ARRAY, sample.head, re.DOTALL))


FORMAT = Format(
    name="flax",
    package=__name__,
    extensions=(".msgpack",),
    is_file=_is_flax,
    lost_in_conversion="the nesting, and every value that is not an array",
)
