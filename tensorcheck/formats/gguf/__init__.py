"""GGUF, the format of llama.cpp."""

from tensorcheck.formats.common.format import Format

FORMAT = Format(
    name="gguf",
    package=__name__,
    extensions=(".gguf",),
    is_file=lambda sample: sample.head.startswith(b"GGUF") and not any(sample.head[5:7]),
    lost_in_conversion="the metadata and the quantization",
)
