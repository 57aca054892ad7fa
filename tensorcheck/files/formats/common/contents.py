"""Identifies a file or an archive's member that is in none of the formats that have a reader."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tensorcheck.core.errors import ReadError, UnknownFormat
from tensorcheck.core.findings import Fate
from tensorcheck.files.formats import why_not_read
from tensorcheck.files.formats.signatures import HEAD_BYTES, has_non_numeric_name, is_media
from tensorcheck.files.storage import Region


class Content(NamedTuple):
    fate: Fate
    description: str = ""


NO_NUMBERS = Content(Fate.NO_NUMBERS)
_MIN_TENSOR_FILE_BYTES = 16  # No format fits a header and a value into fewer bytes.

# The tables below map a pattern for a file's first bytes to a message. Most runs need none, so none is compiled here.
_ZSTD = b"\x28\xb5\x2f\xfd"
_LZ4 = b"\x04\x22\x4d\x18"
_ARCHIVES = {
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    re.escape(_ZSTD): "compressed with zstd. Unpack it first",
    rb"\xfd7zXZ": "compressed with xz. Unpack it first",
    rb"BZh[1-9]1AY": "compressed with bzip2. Unpack it first",
    rb"PK\x03\x04": "a zip archive of no format that is read. Unpack it first",
    re.escape(_LZ4): "compressed with lz4. Unpack it first",
    rb"7z\xbc\xaf|Rar!\x1a\x07": "a 7z or rar archive. Unpack it first",
    rb".{257}ustar": "a tar archive. Unpack it first",
}
# How the usual tensor files begin. This tells them from unknown data when they lie inside another file.
TENSOR_FILE = rb"\x93NUMPY|PK\x03\x04|\x89HDF|GGUF|CDF[\1\2\5]|\x80[\x02-\x05].{40}|...\0\0\0\0\0\{"
_POINTERS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
}
_UNUSABLE_FILES = {
    rb"\Z": "the file is empty: its writer was killed, or the disk was full",
    rb"\x78[\x01\x5e\x9c\xda]": "compressed with zlib, as by joblib, which is not read. Save the arrays with np.savez",
    rb"MATLAB 5\.0": "truncated: a MATLAB header with nothing after it",
    rb"MATLAB 7\.3": "truncated or corrupt: a MATLAB 7.3 header with no HDF5 data after it",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml|error))": (
        "an HTML or XML page, not the data: the download failed. Check the address and your access"
    ),
    rb"\0+\Z": "the file starts with zeros only: space was reserved for it, but it was never written",
}
_TOOL_FILES = (
    rb"\x7fELF|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe|MZ\x90\0|.[\x0a-\x0f]\r\n[\0-\x03]\0\0\0"  # Programs and bytecode.
    rb"|\0\x05\x16\x07|\0\0\0\x01Bud1|\xd0\xcf\x11\xe0|b0VIM"  # What macOS, Windows and editors leave.
    rb"|\n.\n.(<|\[)[!-~]+(>|\])\x15"  # A SentencePiece tokenizer, by its first piece.
    rb"|.{12}\t.{8}\x1a.brain\.Event|:W&B|SQLite format 3"  # Logs of TensorBoard, W&B and MLflow.
)
_NAMES_OF_PICKLES = r"\.(pkl|pickle|distcp)$"
# A text file with such a name is a vocabulary or a list of settings. Any other should have been a checkpoint.
_NAMES_OF_CHECKPOINTS = (
    r"\.(model|weights|params|sav|dill|nemo|tar|tgz|gz|zip|xz|bz2|zst|lz4|7z|rar)$"
    r"|\.tiff?$"  # It may hold measurements.
    r"|\.(pth?|ckpt|safetensors|np[yz]|h5|nc)[-.]\d+$|(^|/)(checkpoint|ckpt)[^./]+$"
)


def _message_for(table: Mapping[bytes, str], head: bytes) -> str | None:
    return next((what for signature, what in table.items() if re.match(signature, head, re.DOTALL)), None)


def _is_text(head: bytes) -> bool:
    """Whether the bytes are text in any encoding.

    Text has no unusual control codes, and is either valid UTF-8 or has spaces, commas or line breaks.
    """
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        head = head.decode("utf-16", "replace").encode()
    if re.search(rb"[\0-\x06\x0e-\x1a\x1c-\x1f]", head):
        return False
    return "\ufffd" not in head.decode(errors="replace")[:-1] or bool(re.search(rb"[ ,\n]", head))


def unreadable_file_error(path: str, head: bytes) -> ReadError:
    """Returns the error for an unreadable file that the user named, or whose extension promises tensors."""
    if damage := _message_for(_POINTERS | _UNUSABLE_FILES, head):
        return ReadError(damage)
    if other := why_not_read(path, head):
        return UnknownFormat(other)
    if archive := _message_for(_ARCHIVES, head):
        return ReadError(archive)
    if len(head) < _MIN_TENSOR_FILE_BYTES:
        return ReadError(f"truncated: {len(head)} bytes are too few for any tensor file")
    return ReadError("not a tensor file of a known format. If it is in a folder, leave it out with --exclude-file")


def identify(path: str, region: Region | None, head: bytes) -> Content:
    """Returns what a file or member holds, for one that the user did not name.

    `head` has its first bytes. An archive is looked into only if its `region` is given.
    """
    if is_media(head) or re.match(_TOOL_FILES, head, re.DOTALL):
        return NO_NUMBERS
    if pointer := _message_for(_POINTERS, head):
        return NO_NUMBERS if has_non_numeric_name(_without_archive_suffix(path)) else Content(Fate.FAILED, pointer)
    is_named_pickle = re.search(_NAMES_OF_PICKLES, path, re.IGNORECASE)
    is_named_checkpoint = re.search(_NAMES_OF_CHECKPOINTS, path, re.IGNORECASE) and not has_non_numeric_name(
        _without_archive_suffix(path)
    )
    other_format = why_not_read(path, head)
    if (is_named_pickle or is_named_checkpoint or other_format) and (damage := _message_for(_UNUSABLE_FILES, head)):
        return Content(Fate.FAILED, damage)
    if other_format:
        return Content(Fate.NOT_READ, other_format)
    if archive := _message_for(_ARCHIVES, head):
        return NO_NUMBERS if _archive_has_no_numbers(path, region, head) else Content(Fate.NOT_READ, archive)
    if is_named_pickle and not re.match(TENSOR_FILE, head, re.DOTALL):
        return Content(Fate.FAILED, "the file is named like a pickle, but is not one")
    if _is_text(head):
        return NO_NUMBERS
    if re.match(TENSOR_FILE, head, re.DOTALL):
        return Content(Fate.NOT_READ, "a tensor file inside another file. Unpack it, and scan it on its own")
    if has_non_numeric_name(path):
        return NO_NUMBERS
    if is_named_checkpoint:
        return Content(Fate.NOT_READ, "the file is named like a checkpoint, but its format is not known")
    return Content(Fate.UNKNOWN, "binary data of an unknown format")


def _without_archive_suffix(path: str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|zst|lz4|zip|7z|rar)$", "", path)


def _archive_has_no_numbers(path: str, region: Region | None, head: bytes) -> bool:
    """Whether an archive holds only text, pictures and the like. Reading stops at the first other member.

    If the archive cannot be unpacked, its name decides.
    """
    from tensorcheck.files.storage.archives import member_heads

    unpacked_name = _without_archive_suffix(path)
    if region is not None and not head.startswith((_ZSTD, _LZ4, b"7z", b"Rar")):  # Python cannot unpack these four.
        with suppress(ReadError):
            members = member_heads(region, unpacked_name, HEAD_BYTES, unless=has_non_numeric_name)
            return all(identify(name, None, start) == NO_NUMBERS for name, start in members)
    return has_non_numeric_name(unpacked_name)
