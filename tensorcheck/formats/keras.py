"""Keras's .keras: a zip archive around an HDF5 file of weights."""

from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.formats import archives
from tensorcheck.formats.hdf5 import reader
from tensorcheck.formats.stores import Region

WEIGHTS = "model.weights.h5"


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    members = archives.open_archive(region).infolist()
    weights = next(member for member in members if member.filename.endswith(WEIGHTS))
    reader.read(file, archives.member_region(region, weights), options)
