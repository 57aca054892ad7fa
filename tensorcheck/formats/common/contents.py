"""Says what a file or a member is, when it is none of the formats that are read."""

import codecs
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from tensorcheck.core.errors import ReadError, UnknownFormat
from tensorcheck.storage.stores import Region

HEAD_BYTES = 512

# Signatures are patterns for the first bytes. Most runs need none, so they are not compiled here.
_OTHER_FORMATS = {
    rb"\x0e\x03\x13\x01": "HDF4, which is not read. Convert it to HDF5 with h4toh5",
    rb"PAR1[\0-\x1f]": "a Parquet table, which is not read",
    rb"ARROW1|FEA1": "an Arrow table, which is not read",
    rb"lmgg|tjgg|fmgg": "a GGML file, which is not read. Convert it to GGUF",
    rb"....TFL3": "TensorFlow Lite, which is not read",
    rb"....ET\d\d": "ExecuTorch, which is not read",
    rb"....ORTM": "an ONNX Runtime model, which is not read",
    rb"[fp]trt": "a TensorRT engine, which is not read",
    rb"SIMPLE  = ": "FITS, which is not read",
    rb"GRIB...[\x01\x02]": "GRIB, which is not read",
}
_WRAPPERS = {
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    rb"\xfd7zXZ": "compressed with xz. Unpack it first",
    rb"BZh[1-9]1AY": "compressed with bzip2. Unpack it first",
    rb"PK\x03\x04": "a zip archive of no format that is read. Unpack it first",
    rb".{257}ustar": "a tar archive. Unpack it first",
}
_POINTERS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
}
_ACCIDENTS = {
    rb"\Z": "the file is empty: its writer was killed, or the disk was full",
    rb"\x78[\x01\x5e\x9c\xda]": "compressed with zlib, as by joblib, which is not read. Save the arrays with np.savez",
    rb"MATLAB 5\.0": "truncated: a MATLAB header with nothing after it",
    rb"MATLAB 7\.3": "truncated or corrupt: a MATLAB 7.3 header with no HDF5 data after it",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml|error))": (
        "an HTML or XML page, not the data: the download failed. Check the address and your access"
    ),
    rb"\0+\Z": "the file starts with zeros only: space was reserved for it, but it was never written",
}
# These have no signature, or may begin with text.
_OTHER_FORMATS_BY_NAME = {
    r"\.tflite$": "TensorFlow Lite",
    r"\.(engine|trt)$": "TensorRT",
    r"(?<!fingerprint)(?<!keras_metadata)\.pb$": "Protocol buffer",
    r"\.mlmodel$|\.ml(package|modelc)/.*\.bin$": "Core ML",
    r"openvino[^/]*\.bin$": "OpenVINO",
    r"\.pdi?params$": "PaddlePaddle",
    r"\.joblib$": "joblib",
}
_MEDIA = (
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....(WEBP|WAVE|AVI )|BM....\0\0\0\0|II\*\0|MM\0\*|P[4-6]\s+[\d#]|%PDF|%!PS"
    rb"|....ftyp|\0\0\0\x0c(jP  |JXL )|\x1aE\xdf\xa3|OggS|fLaC|ID3|wOF[F2]|OTTO"
)
_TOOLS_OWN = (
    rb"\x7fELF|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe|MZ\x90\0|.[\x0a-\x0f]\r\n[\0-\x03]\0\0\0"  # Programs and bytecode.
    rb"|\0\x05\x16\x07|\0\0\0\x01Bud1|\xd0\xcf\x11\xe0|b0VIM"  # What macOS, Windows and editors leave.
    rb"|\n.\n.(<|\[)[!-~]+(>|\])\x15"  # A SentencePiece tokenizer, by its first piece.
    rb"|.{12}\t.{8}\x1a.brain\.Event|:W&B|SQLite format 3"  # Logs of TensorBoard, W&B and MLflow.
)
_NAMES_OF_CHECKPOINTS = r"\.(model|pkl|pickle|tar|weights|params)$|^(checkpoint|ckpt)[^.]+$"
_HARMLESS_NAMES = (
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|ico|pdf|mp[34]|wav|flac|ogg|webm|avi|mov|ttf|otf)$"
    r"|\.(txt|md|rst|jsonl?|ya?ml|toml|xml|rels|html?|csv|tsv|log|py|ipynb|spm|vocab)$|/$"
    r"|(tokenizer|spiece|sentencepiece\S*)\.model$|(fingerprint|keras_metadata)\.pb$|tfevents"
)


def _lookup(table: Mapping[bytes, str], head: bytes) -> str | None:
    return next((what for signature, what in table.items() if re.match(signature, head, re.DOTALL)), None)


def _other_format(path: str, head: bytes) -> str | None:
    if known := _lookup(_OTHER_FORMATS, head):
        return known
    for pattern, name in _OTHER_FORMATS_BY_NAME.items():
        if re.search(pattern, path, re.IGNORECASE):
            return f"{name} files are not read. Export the weights to safetensors"
    return None


def is_media(head: bytes) -> bool:
    return bool(re.match(_MEDIA, head, re.DOTALL))


def has_harmless_name(path: str) -> bool:
    return bool(re.search(_HARMLESS_NAMES, path, re.IGNORECASE))


def _is_text(head: bytes) -> bool:
    """In any encoding: text has few control codes, and has white space unless it is UTF-8."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        head = head.decode("utf-16", "replace").encode()
    if re.search(rb"[\0-\x06\x0e-\x1a\x1c-\x1f]", head):
        return False
    return "\ufffd" not in head.decode(errors="replace")[:-1] or bool(re.search(rb"[ ,\n]", head))


def refusal(path: str, head: bytes) -> ReadError:
    """For a file that should have been a tensor file, since the user or its extension says so."""
    if accident := _lookup(_POINTERS | _ACCIDENTS, head):
        return ReadError(accident)
    if other := _other_format(path, head):
        return UnknownFormat(other)
    if wrapper := _lookup(_WRAPPERS, head):
        return ReadError(wrapper)
    if len(head) < 16:
        return ReadError(f"truncated: {len(head)} bytes are too few for any tensor file")
    return ReadError("not a tensor file of a known format. If it is in a folder, leave it out with --exclude-file")


def suspicion(path: str, region: Region, head: bytes) -> str | None:
    """Why something that was only come across may hold numbers, or None if it holds none."""
    if is_media(head) or re.match(_TOOLS_OWN, head, re.DOTALL):
        return None
    if pointer := _lookup(_POINTERS, head):
        return None if has_harmless_name(path) else pointer
    if other := _other_format(path, head):
        return other
    if not head and re.search(_NAMES_OF_CHECKPOINTS, os.path.basename(path)):
        return _lookup(_ACCIDENTS, head)
    if wrapper := _lookup(_WRAPPERS, head):
        return None if _wraps_nothing(path, region, head) else wrapper
    return None if _is_text(head) or has_harmless_name(path) else "binary data of a format that is not read"


def _wraps_nothing(path: str, region: Region, head: bytes) -> bool:
    """By the names of what is inside."""
    if head.startswith(b"PK"):
        from tensorcheck.storage.archives import open_archive

        with suppress(ReadError):
            return all(map(has_harmless_name, open_archive(region).namelist()))
    return has_harmless_name(os.path.splitext(path)[0])
