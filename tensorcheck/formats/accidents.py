"""Says what a file is when it is none of the formats that are read."""

import os

_SIGNATURES = [
    (b"version https://git-lfs", "a Git LFS pointer, not the data. Run `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer, not the data. Run `git annex get`"),
    (b"MATLAB 7.3", "truncated or corrupt: a MATLAB 7.3 header with no HDF5 data after it"),
    (b"MATLAB", "a MATLAB 5 file, which is not read. Save it with -v7.3, which is"),
    (b"CDF", "netCDF-3, which is not read. Convert it to netCDF-4, which is: `nccopy -k nc4 IN OUT`"),
    (b"\x0e\x03\x13\x01", "HDF4, which is not read. Convert it to HDF5 with h4toh5"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd. Unpack it first"),
    (b"\xfd7zXZ", "compressed with xz. Unpack it first"),
    (b"BZh", "compressed with bzip2. Unpack it first"),
    (b"PAR1", "a Parquet table, which is not read"),
    (b"lmgg", "a GGML file, which is not read. Convert it to GGUF, which is"),
    (b"tjgg", "a GGML file, which is not read. Convert it to GGUF, which is"),
    (b"PK\3\4", "a zip archive that holds no NumPy, PyTorch or Keras data. Unpack it first"),
]

# Other tools' tensor files. In a folder they are named, and left out.
UNREAD_EXTENSIONS = {
    ".onnx": "ONNX",
    ".onnx_data": "ONNX",
    ".msgpack": "Flax msgpack",
    ".tflite": "TensorFlow Lite",
    ".pb": "TensorFlow protobuf",
    ".data-00000-of-00001": "TensorFlow checkpoint",
    ".ot": "rust-bert",
    ".mlmodel": "Core ML",
    ".pdparams": "PaddlePaddle",
    ".joblib": "joblib",
}


def explain(path: str, head: bytes) -> str:
    if not head:
        return "the file is empty: its writer was killed, or the disk was full"
    for signature, explanation in _SIGNATURES:
        if head.startswith(signature):
            return explanation
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml", b"<error")):
        return "an HTML or XML page, not the data: the download failed. Check the address and your access"
    if head[257:262] == b"ustar":
        return "a tar archive. Unpack it first"
    if not head.strip(b"\0"):
        return "the file starts with zeros only: space was reserved for it, but it was never written"
    if known := UNREAD_EXTENSIONS.get(os.path.splitext(path)[1].lower()):
        return f"{known} files are not read. Export the weights to safetensors"
    if len(head) < 16:
        return f"truncated: {len(head)} bytes are too few for any tensor file"
    return "not a tensor file of a known format. If it is in a folder, leave it out with --exclude-file"
