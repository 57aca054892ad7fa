"""Parquet and Arrow, through pyarrow. Each numeric column is a tensor, however deeply it is nested."""

from tensorcheck.core import extras
from tensorcheck.core.errors import UnknownFormat
from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.files.storage import Region


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    extras.require("pyarrow", "tables", f"{file.format.capitalize()}", UnknownFormat)
    from tensorcheck.files.formats.tables import columns, parts

    table = parts.Parquet(region) if file.format == "parquet" else parts.open_arrow(region)
    columns.add_columns(file, table, options)
