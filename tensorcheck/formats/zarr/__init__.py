"""Zarr 2 and 3: a tree of folders, with a file for each chunk."""

from tensorcheck.formats.common.format import Format

FORMAT = Format(
    name="zarr",
    package=__name__,
    is_folder=lambda names: any(name in names for name in ("zarr.json", ".zarray", ".zgroup", ".zmetadata")),
    owns_subfolders=True,
    lost_in_conversion="attributes, chunking and compression",
)
