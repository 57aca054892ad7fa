"""NumPy's .npy: a header and raw values, perhaps several times over."""

from tensorcheck.formats.common.format import Format

MAGIC = b"\x93NUMPY"

FORMAT = Format(
    name="npy",
    package=__name__,
    extensions=(".npy",),
    is_file=lambda sample: sample.head.startswith(MAGIC),
    writable=True,
    converts_to=(".npy",),
)
