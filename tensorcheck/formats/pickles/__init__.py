"""Pickles, read with inert stand-ins: nothing that a file names is ever imported or called."""

import re
from contextlib import suppress

from tensorcheck.formats.common.format import Format, Sample


def _is_pickle(sample: Sample) -> bool:
    """Protocols 0 and 1 have no mark. They begin with valid opcodes, one of which puts something in the memo."""
    if re.match(rb"\x80[\x02-\x05]", sample.head):
        return True
    if not re.match(rb"[(\]}cVSXU].*?(p[01]\n|q[\0\x01])", sample.head, re.DOTALL):
        return False
    import pickletools

    with suppress(ValueError):
        return any(opcode.name.endswith("PUT") for opcode, _, _ in pickletools.genops(sample.head))
    return False


FORMAT = Format(
    name="pickle",
    package=__name__,
    is_file=_is_pickle,
    lost_in_conversion="the nesting, and every value that is not a tensor",
)
