"""safetensors: the length of a JSON header, the header, and raw values without gaps."""

from tensorcheck.formats.common.format import Format

FORMAT = Format(
    name="safetensors",
    package=__name__,
    extensions=(".safetensors",),
    is_file=lambda sample: sample.head[5:8] == b"\0\0\0" and sample.head[8:].lstrip().startswith(b"{"),
    writable=True,
    converts_to=(".safetensors",),
    lost_in_conversion="the metadata",
)
