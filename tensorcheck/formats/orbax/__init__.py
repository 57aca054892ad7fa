"""Orbax: a folder of Zarr arrays, plain or inside an OCDBT database."""

from collections.abc import Collection
from importlib.util import find_spec

from tensorcheck.formats.common.format import Format

MANIFEST, METADATA = "manifest.ocdbt", "_METADATA"


def _is_orbax(names: Collection[str]) -> bool:
    """Without tensorstore, plain arrays can still be read as Zarr, one by one."""
    return MANIFEST in names or (METADATA in names and find_spec("tensorstore") is not None)


FORMAT = Format(
    name="orbax",
    package=__name__,
    is_folder=_is_orbax,
    owns_subfolders=True,
    lost_in_conversion="the nesting, the sharding, and every value that is not an array",
)
