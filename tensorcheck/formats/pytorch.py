"""PyTorch's checkpoints: a zip archive of a pickle and storages, or the older stream of both. Also bare pickles."""

from functools import cache
from typing import Any, NamedTuple
from zipfile import ZipInfo

from tensorcheck.core import limits
from tensorcheck.core.errors import ReadError
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.formats import archives
from tensorcheck.formats.npy import stem_of
from tensorcheck.formats.pickles import arrays, machine
from tensorcheck.formats.pickles.machine import Object, Persistent
from tensorcheck.formats.pickles.torch_tensors import TorchReader, storage_dtype
from tensorcheck.formats.pickles.walk import Walk
from tensorcheck.formats.stores import Region, truncated

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class Archive(NamedTuple):
    """The `origin` of a checkpoint in the zip form."""

    members: dict[str, ZipInfo]  # By their names within the top folder.
    big_endian: bool


def read(file: TensorFile, region: Region, options: ReadOptions, name: str = "") -> None:
    """`name` goes before the names in it."""
    if region.read(0, 2) == b"PK":
        _read_archive(file, region, options, name)
    elif (first := machine.load(region)).root == _LEGACY_MAGIC:
        for number in range(limits.TENSORS):  # torch.save can append to an open file.
            root, reader, region = _legacy(region)
            walk(file, options, str(number or name), root, reader)
            if not region.size:
                break
    else:
        file.format, rest = "pickle" if file.format == "pytorch" else file.format, region
        for number in range(limits.TENSORS):  # pickle.dump can append to an open file.
            walk(file, options, str(number or name), first.root)
            if not (rest := rest.part(first.size)).size:
                break
            first = machine.load(rest)


def walk(
    file: TensorFile, options: ReadOptions, name: str, root: Any, reader: TorchReader | None = None
) -> list[Tensor]:
    walker = Walk(file, options, stem_of(file))
    walker.readers = [reader or TorchReader(_no_storage), arrays.read]
    return walker.run(name, root)


def _no_storage(key: str) -> Region:
    raise ReadError("its values are not in this file: it is only the pickle of a checkpoint")


def _read_archive(file: TensorFile, region: Region, options: ReadOptions, name: str) -> None:
    archives.prefetch_headers(region)
    infos = archives.open_archive(region).infolist()
    top = min((info.filename for info in infos if info.filename.endswith("data.pkl")), key=len).removesuffix("data.pkl")
    members = {info.filename.removeprefix(top): info for info in infos}

    @cache
    def member(name: str) -> Region:
        if name not in members:
            raise ReadError(f"corrupt: the archive has no member {name}")
        return archives.member_region(region, members[name])

    big_endian = "byteorder" in members and member("byteorder").read(0, 3) == b"big"
    file.origin = Archive(members, big_endian)
    for stem in ("data", "constants"):  # TorchScript has constants too.
        if f"{stem}.pkl" in members:
            limits.check("the size of the pickle", members[f"{stem}.pkl"].file_size, limits.PICKLE_BYTES)
            reader = TorchReader(member, big_endian, f"{stem}/")
            walk(file, options, name if stem == "data" else stem, machine.load(member(f"{stem}.pkl")).root, reader)


def _legacy(region: Region) -> tuple[Any, TorchReader, Region]:
    """The object, the reader of its tensors, and what follows it."""
    try:
        return _legacy_parts(region)
    except (TypeError, LookupError, AttributeError) as error:
        raise ReadError("corrupt: its pickles do not describe its storages") from error


def _legacy_parts(region: Region) -> tuple[Any, TorchReader, Region]:
    """Five pickles, ending in the object and its storages' keys. Then each storage's size and bytes."""
    pickles = []
    for _ in range(5):
        pickles.append(machine.load(region))
        region = region.part(pickles[-1].size)
    itemsizes = {
        each.key[2]: storage_dtype(each).storage.itemsize for each in pickles[3].persistent if each.key[0] == "storage"
    }
    storages = {}
    for key in pickles[4].root:
        if type(key) is not str or key not in itemsizes:
            raise ReadError("corrupt: a storage belongs to no tensor")
        size = int.from_bytes(region.read(0, 8), "little") * itemsizes[key]
        if 8 + size > region.size:
            raise truncated("the file", region.start + 8 + size, region.start + region.size)
        storages[key], region = region.part(8, size), region.part(8 + size)
    return pickles[3].root, TorchReader(storages.__getitem__), region


def embedded_storage(call: Object) -> tuple[Persistent, TorchReader]:
    """Outside torch.save, a tensor pickles its storage as the bytes of a small checkpoint of the older kind."""
    call.state = call.state or _legacy(arrays.region_of(call.arguments[0]))[:2]
    return call.state  # type: ignore[no-any-return]
