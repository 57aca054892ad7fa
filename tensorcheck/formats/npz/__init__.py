"""NumPy's .npz: a zip archive of .npy files. SciPy's sparse matrices are among them."""

from tensorcheck.formats.common.format import Format

_EMPTY_ARCHIVE = b"PK\5\6"

FORMAT = Format(
    name="npz",
    package=__name__,
    extensions=(".npz",),
    is_file=lambda sample: sample.has_member(".npy") or sample.head.startswith(_EMPTY_ARCHIVE),
    writable=True,
    converts_to=(".npz",),
)
