"""Reads the weights of a .keras file."""

from zipfile import ZipInfo

from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.formats.common.members import account_for
from tensorcheck.formats.hdf5 import reader
from tensorcheck.formats.keras import WEIGHTS
from tensorcheck.storage import archives
from tensorcheck.storage.stores import Region


def weights_member(members: list[ZipInfo]) -> ZipInfo:
    return min((member for member in members if member.filename.endswith(WEIGHTS)), key=lambda each: len(each.filename))


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    members = archives.open_archive(region).infolist()
    weights = weights_member(members)
    for member in members:
        content = archives.member_region(region, member)
        if content.checksum:
            file.checksums[member.filename] = content.checksum
        if member is not weights:
            account_for(file, member.filename, content)
    reader.read(file, archives.member_region(region, weights), options)
