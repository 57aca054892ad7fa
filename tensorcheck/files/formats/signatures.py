"""Recognises a format by a file's first bytes and its name, where one pattern in the table is not enough."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

from tensorcheck.core.source import Store
from tensorcheck.files.storage import Region

HEAD_BYTES = 512  # A file is recognised by this many of its first bytes. The deepest signature ends at byte 348.

NPY_MAGIC = b"\x93NUMPY"
KERAS_WEIGHTS = "model.weights.h5"
ORBAX_MANIFEST, ORBAX_METADATA = "manifest.ocdbt", "_METADATA"
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")
_MEDIA = (
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....(WEBP|WAVE|AVI )|BM....\0\0\0\0|II\*\0|MM\0\*|P[4-6]\s+[\d#]|%PDF|%!PS"
    rb"|....ftyp|\0\0\0\x0c(jP  |JXL )|\x1aE\xdf\xa3|OggS|fLaC|ID3|wOF[F2]|OTTO"
)
_NON_NUMERIC_NAMES = (
    r"\.(png|jpe?g|gif|webp|bmp|svg|ico|pdf|mp[34]|wav|flac|ogg|webm|avi|mov|ttf|otf)$"
    r"|\.(txt|md|rst|jsonl?|ya?ml|toml|xml|rels|html?|csv|tsv|log|py|ipynb|spm|vocab)$|/$"
    r"|(tokenizer|spiece|sentencepiece\S*)\.model$|(fingerprint|keras_metadata|\.xplane)\.pb$|tfevents"
    r"|\.(log\.\d+|out|err|lock|wandb|prof|tiktoken)$|(^|/)wandb/latest-run$"
)


class FileHead(NamedTuple):
    """A file with its first bytes, which is enough to recognise its format."""

    store: Store
    head: bytes

    @staticmethod
    def of(store: Store) -> "FileHead":
        return FileHead(store, store.read(0, HEAD_BYTES))

    @property
    def name(self) -> str:
        """The file's name in lower case, for the formats that have no signature."""
        return os.path.basename(self.store.path).lower()

    def has_member(self, suffix: str) -> bool:
        """Whether the file is a zip archive with a member whose name ends in `suffix`."""
        if not self.head.startswith(b"PK\3\4"):
            return False
        from tensorcheck.files.storage.archives import open_archive

        return any(name.endswith(suffix) for name in open_archive(Region.of(self.store)).namelist())


def is_media(head: bytes) -> bool:
    """Whether the bytes begin a picture, a document, sound, video or a font."""
    return bool(re.match(_MEDIA, head, re.DOTALL))


def has_non_numeric_name(path: str) -> bool:
    """Whether the name is that of text, media, a tokenizer or a log, which hold nothing to check."""
    return bool(re.search(_NON_NUMERIC_NAMES, path, re.IGNORECASE))


TENSORFLOW_SHARD = re.compile(r"\.data-\d{5}-of-\d{5}$")

_VARINT = rb"[\x80-\xff]{0,4}[\0-\x7f]"
_TENSORFLOW_NODE = (
    rb"\n" + _VARINT + rb"\n" + _VARINT + rb"[!-~]+?\x12[\x01-\x40][A-Z]"
)  # A graph's node, with its name and op.


def is_tensorflow(sample: FileHead) -> bool:
    name, head = sample.name, sample.head
    if name.endswith(".index"):
        return head.startswith(b"\0\0") and head[3:4] == b"\x08"  # The entry that counts the shards.
    if name.endswith(".pb"):
        return bool(re.match(rb"\x08\x01\x12|" + _TENSORFLOW_NODE, head))
    if name.endswith(".meta"):
        return bool(re.match(rb"\n" + _VARINT + rb"\x12" + _VARINT + rb"\n", head))
    return bool(TENSORFLOW_SHARD.search(name))


_PYTORCH_MAGIC = 0x1950A86A20F9469CFC6C


def is_legacy_pytorch(head: bytes) -> bool:
    """Whether the bytes begin a checkpoint from before the zip form.

    Its first pickle holds a magic number, in binary or as text.
    """
    return _PYTORCH_MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % _PYTORCH_MAGIC)


def is_pickle(sample: FileHead) -> bool:
    """Whether the file is a pickle.

    Protocols 0 and 1 have no signature, so they must begin with valid opcodes, one of which puts a value in the memo.
    """
    if re.match(rb"\x80[\x02-\x05]", sample.head):
        return True
    if not re.match(rb"[(\]}cVSXU].*?(p[01]\n|q[\0\x01])", sample.head, re.DOTALL):
        return False
    import pickletools

    with suppress(ValueError):
        return any(opcode.name.endswith("PUT") for opcode, _, _ in pickletools.genops(sample.head))
    return False


_MATLAB_5 = (b"\0\1IM", b"\1\0MI")
_MATLAB_4_TYPES = {
    (1000 * is_big + 10 * precision + kind).to_bytes(4, "big" if is_big else "little")
    for is_big in (0, 1)
    for precision in range(6)
    for kind in range(3)
}


def is_matlab(sample: FileHead) -> bool:
    """Whether the file is MATLAB 4 or 5.

    Version 4 has no signature. It begins with the type of its first matrix, and soon after has the length of a name.
    """
    head = sample.head
    is_version_5 = head[124:128] in _MATLAB_5 and 0 not in head[:4]
    return is_version_5 or (sample.name.endswith(".mat") and head[:4] in _MATLAB_4_TYPES and any(head[16:20]))


def is_tiff(sample: FileHead) -> bool:
    """Whether the file is a TIFF or a BigTIFF. A camera's raw pictures begin in the same way."""
    is_raw = sample.name.endswith((".dng", ".cr2", ".nef", ".arw", ".pef", ".srw"))
    return bool(re.match(rb"II[*+]\0|MM\0[*+]", sample.head)) and not is_raw


def is_orbax(names: Collection[str]) -> bool:
    """Whether a folder with these files is an Orbax checkpoint.

    Without tensorstore, one that has no OCDBT database is not claimed, so that its arrays can still be read as Zarr.
    """
    return ORBAX_MANIFEST in names or (ORBAX_METADATA in names and find_spec("tensorstore") is not None)


def is_distributed_metadata(name: str) -> bool:
    """Whether the name is `.metadata`, or `__0.metadata` as ranks write it when they do not coordinate."""
    return bool(re.fullmatch(r"(__\d+)?\.metadata", name))


_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(sample: FileHead) -> bool:
    """Whether the file has HDF5's signature, at its start or after a user block of 512, 1024, 2048... bytes."""
    if sample.head.startswith(_HDF5_SIGNATURE):
        return True
    if is_media(sample.head):
        return False
    offsets = (512 << power for power in range((sample.store.size // 512).bit_length()))
    return any(sample.store.read(offset, 8) == _HDF5_SIGNATURE for offset in offsets)


_ONNX_VERSION = rb"\x08[\x01-\x1f]"
_PRODUCER_OR_GRAPH = rb"(\x12[\0-\x7f][a-zA-Z][ -~]{2}|\x12\0\x1a|:[\x80-\xff]{0,4}[\0-\x7f][\n\x12*])"

# FileHead inputs and outputs are messages of their own. Each begins with a name or a shape, and then a type.
_ONNX_NAME = rb"\n[\0-\x7f][ -~]*"
_LISTED_SHAPE = rb"(\x08[\x80-\xff]{0,8}[\0-\x7f])*"
_PACKED_SHAPE = b"|".join(rb"\n\x%02x[\0-\xff]{%d}" % (size, size) for size in range(1, 17))
# The type of a sequence or an optional says in which field its elements follow. A scalar of int8 begins as a
# sequence of sequences does, but no such element comes next.
_ONNX_ELEMENTS = rb"\x01\x1a|\x02\x22|\x03\x2a([\x02-\x7f]|[\x80-\xff]{1,4}[\0-\x7f])[\n\x10]|\x04\x32|\x05\x3a"
_ONNX_DATA = {
    "sequence": rb"(%b)?\x10(%b)|%b\x10[\0-\x05]\Z" % (_ONNX_NAME, _ONNX_ELEMENTS, _ONNX_NAME),
    "map": rb"(%b)?\x10([\x02-\x0d]\x18|\x08\x22)" % _ONNX_NAME,
    "tensor": rb"(%b|%b)\x10[\x01-\x3f][\x22\x2a\x32\x3a\x42\x4a\x52\x5a\x62\x6a]" % (_LISTED_SHAPE, _PACKED_SHAPE),
}


def kind_of_onnx_data(sample: FileHead) -> str | None:
    """Returns "tensor", "sequence" or "map" for ONNX sample data such as input_0.pb, and otherwise None."""
    if not sample.name.endswith(".pb") or has_non_numeric_name(sample.name):
        return None
    return next((kind for kind, pattern in _ONNX_DATA.items() if re.match(pattern, sample.head)), None)


def is_onnx(sample: FileHead) -> bool:
    """Whether the file is an ONNX model or its sample data. A model has no signature, but begins with its version."""
    pattern = _ONNX_VERSION if sample.name.endswith(".onnx") else _ONNX_VERSION + _PRODUCER_OR_GRAPH
    return bool(re.match(pattern, sample.head) or kind_of_onnx_data(sample))


_MSGPACK_ROOT = rb"[\x80-\x9f\xc7-\xc9\xd8\xdc-\xdf]"  # A map, a list or an extension.
_MSGPACK_ARRAY = rb"[\x01\x03]\x93[\x90-\x9f].{0,40}?[\xa4-\xbf](b?float|u?int|complex|bool)"
_MAP_WITH_A_NAME = rb"([\x81-\x8f]|\xde..)[\xa1-\xbf][\w.-]"


def is_flax(sample: FileHead) -> bool:
    """Whether the file is a Flax checkpoint. Older ones are named `checkpoint_N`, with no extension."""
    if re.search(r"\.msgpack$|^checkpoint_\d+$", sample.name):
        return bool(re.match(_MSGPACK_ROOT, sample.head))
    return bool(re.match(_MAP_WITH_A_NAME + rb".*?" + _MSGPACK_ARRAY, sample.head, re.DOTALL))
