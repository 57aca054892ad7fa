"""Pickles, read with inert stand-ins: nothing that a file names is ever imported or called."""

from tensorcheck.formats.common.format import Format

FORMAT = Format(
    name="pickle",
    package=__name__,
    is_file=lambda sample: sample.head.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")),
    lost_in_conversion="the nesting, and every value that is not a tensor",
)
