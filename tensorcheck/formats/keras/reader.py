"""Reads the weights of a .keras file."""

from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.formats.hdf5 import reader
from tensorcheck.formats.keras import WEIGHTS
from tensorcheck.storage import archives
from tensorcheck.storage.stores import Region


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    members = archives.open_archive(region).infolist()
    weights = next(member for member in members if member.filename.endswith(WEIGHTS))
    for member in members:
        if checksum := archives.member_region(region, member).checksum:
            file.checksums[member.filename] = checksum
    reader.read(file, archives.member_region(region, weights), options)
