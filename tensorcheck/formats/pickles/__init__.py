"""Pickles, read with inert stand-ins: nothing that a file names is ever imported or called."""

import re

from tensorcheck.formats.common.format import Format

# Protocols 0 and 1 have no mark, but begin by making a container or naming a class, and remembering it.
_START = re.compile(rb"\x80[\x02-\x05]|\(*(\([dl]|[}\]]|c[\w.]+\n\w+\n)(p\d+\n|q[\0\x01])")

FORMAT = Format(
    name="pickle",
    package=__name__,
    is_file=lambda sample: bool(_START.match(sample.head)),
    lost_in_conversion="the nesting, and every value that is not a tensor",
)
