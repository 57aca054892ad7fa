"""The table of formats: how each is recognised, read and written, or why it is not read.

A reader or a writer is imported only once a file needs it.
"""

import os
import re
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple

from tensorcheck.core.errors import WriteError
from tensorcheck.core.tensor import TensorFile
from tensorcheck.files.formats import signatures
from tensorcheck.files.formats.signatures import FileHead


class Format(NamedTuple):
    """One row of the table of formats. A row without a `reader` only names a format that is not supported."""

    name: str
    reader: str = ""  # The module in this package that has read(file, region, options) or read_folder.
    writer: str = ""  # The module in this package that has the class Writer.
    extensions: tuple[str, ...] = ()  # A file with such a name must be a tensor file.
    signature: bytes = b""  # A regular expression for a file's first bytes.
    is_file: Callable[[FileHead], bool] | None = None  # Recognises a file for which a signature is not enough.
    is_folder: Callable[[Collection[str]], bool] | None = None  # Recognises a folder by the names of its files.
    owns_subfolders: bool = False
    owns_file: Callable[[str], bool] = lambda name: True  # Whether a file in the folder is a part of the checkpoint.
    converts_to: tuple[str, ...] = ()  # The output extensions that convert any other format to this one.
    lost_in_conversion: str = ""  # What is dropped when a file is written in another format.
    # For a format without a reader:
    name_pattern: str = ""  # A regular expression for its file names, since it may have no signature.
    advice: str = ""

    def has_signature(self, head: bytes) -> bool:
        return bool(self.signature and re.match(self.signature, head, re.DOTALL))

    def load_reader(self) -> Any:
        return import_module(f"{__name__}.{self.reader}")


_ALL_BUT_TENSORS = "the nesting, and every value that is not a tensor"
_ALL_BUT_NUMBERS = "every column that does not hold numbers"
_EXPORT_ADVICE = "Export the weights to safetensors"
_EMPTY_ZIP = rb"PK\x05\x06"

# The first row that recognises a file is its format.
_TABLE = (
    Format(
        "tensorflow",
        "tensorflow",
        is_file=signatures.is_tensorflow,
        lost_in_conversion="the graph, and every value that is not a number",
    ),
    Format("npy", "npy", "npy.writer", (".npy",), signatures.NPY_MAGIC, converts_to=(".npy",)),
    Format(
        "safetensors",
        "safetensors",
        "safetensors.writer",
        (".safetensors",),
        rb".{5}\0\0\0\s*\{",
        converts_to=(".safetensors",),
        lost_in_conversion="the metadata",
    ),
    Format(
        "pt2",
        "exported",
        extensions=(".pt2",),
        is_file=lambda sample: any(map(sample.has_member, ("archive_format", "serialized_exported_program.json"))),
        lost_in_conversion="the program",
    ),
    Format(
        "pytorch",
        "pytorch",
        "pytorch.writer",
        (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar", ".ptl"),
        is_file=lambda sample: signatures.is_legacy_pytorch(sample.head) or sample.has_member("data.pkl"),
        lost_in_conversion=_ALL_BUT_TENSORS,
    ),
    Format("pickle", "pickles", is_file=signatures.is_pickle, lost_in_conversion=_ALL_BUT_TENSORS),
    Format(
        "gguf",
        "gguf",
        extensions=(".gguf",),
        signature=rb"GGUF(.\0\0|.?\0?\Z)",
        lost_in_conversion="the metadata and the quantization",
    ),
    Format("netcdf3", "netcdf3", signature=rb"CDF[\x01\x02\x05]"),
    Format(
        "matlab",
        "matlab",
        is_file=signatures.is_matlab,
        lost_in_conversion="the nesting, and every value that is not a number",
    ),
    Format(
        "npz",
        "npz",
        "npz.writer",
        (".npz",),
        _EMPTY_ZIP,
        is_file=lambda sample: sample.has_member(".npy"),
        converts_to=(".npz",),
    ),
    Format(
        "keras",
        "keras",
        "keras.writer",
        (".keras",),
        is_file=lambda sample: sample.has_member(signatures.KERAS_WEIGHTS),
        lost_in_conversion="the model's configuration, and attributes",
    ),
    Format(
        "orbax",
        "orbax",
        is_folder=signatures.is_orbax,
        owns_subfolders=True,
        lost_in_conversion="the nesting, the sharding, and every value that is not an array",
    ),
    Format(
        "zarr",
        "zarr",
        is_file=lambda sample: any(map(sample.has_member, signatures.ZARR_MARKERS)),
        is_folder=lambda names: any(name in names for name in signatures.ZARR_MARKERS),
        owns_subfolders=True,
        lost_in_conversion="chunking and compression",
    ),
    Format(
        "pytorch-distributed",
        "distributed",
        is_folder=lambda names: any(name.endswith(".distcp") for name in names),
        owns_file=lambda name: name.endswith(".distcp") or signatures.is_distributed_metadata(name),
        lost_in_conversion="the sharding, and every value that is not a tensor",
    ),
    Format(
        "hdf5",
        "hdf5",
        "hdf5.writer",
        (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".nc", ".nc4", ".mat"),
        is_file=signatures.is_hdf5,
        converts_to=(".h5", ".hdf5", ".hdf"),
        lost_in_conversion="links, chunking and compression",
    ),
    Format("onnx", "onnx", extensions=(".onnx",), is_file=signatures.is_onnx, lost_in_conversion="the graph"),
    Format(
        "flax",
        "flax",
        extensions=(".msgpack",),
        is_file=signatures.is_flax,
        lost_in_conversion="the nesting, and every value that is not an array",
    ),
    Format(
        "parquet", "tables", extensions=(".parquet",), signature=rb"PAR1[\0-\x1f]", lost_in_conversion=_ALL_BUT_NUMBERS
    ),
    Format(
        "arrow",
        "tables",
        extensions=(".arrow", ".feather"),
        signature=rb"ARROW1|\xff{4}.{4}\x10\0\0\0",
        lost_in_conversion=_ALL_BUT_NUMBERS,
    ),
    Format("tiff", "tiff", is_file=signatures.is_tiff, lost_in_conversion="the tags, such as a map's coordinates"),
    # The formats below hold numbers, but have no reader.
    Format("HDF4", signature=rb"\x0e\x03\x13\x01", name_pattern=r"\.hdf4?$", advice="Convert it to HDF5 with h4toh5"),
    Format("Feather 1", signature=rb"FEA1", advice="Save it again with pyarrow"),
    Format("ORC", name_pattern=r"\.orc$"),
    Format("Avro", signature=rb"Obj\x01"),
    Format("FITS", signature=rb"SIMPLE  = ", name_pattern=r"\.(fits|fts|fz)$"),
    Format("GRIB", signature=rb"GRIB...[\x01\x02]", name_pattern=r"\.gri?b2?$"),
    Format("NIfTI", signature=rb"(\x5c\x01\0\0|\0\0\x01\x5c).{340}n[+i]1\0|.{4}n[+i]2\0\r\n", name_pattern=r"\.nii$"),
    Format("R data", signature=rb"RD[XB][23]\n", name_pattern=r"\.(rds|rda|rdata)$"),
    Format("TFRecord", name_pattern=r"\.tfrecords?(-\d+-of-\d+)?$"),
    Format("Faiss", name_pattern=r"\.faiss$"),
    Format("GGML", signature=rb"lmgg|tjgg|fmgg", name_pattern=r"\.ggml$", advice="Convert it to GGUF"),
    Format("TensorFlow Lite", signature=rb"....TFL3", name_pattern=r"\.tflite$", advice=_EXPORT_ADVICE),
    Format("ExecuTorch", signature=rb"....ET\d\d", name_pattern=r"\.pte$", advice=_EXPORT_ADVICE),
    Format("ONNX Runtime", signature=rb"....ORTM", name_pattern=r"\.ort$", advice=_EXPORT_ADVICE),
    Format("TensorRT", signature=rb"[fp]trt", name_pattern=r"\.(engine|trt)$", advice=_EXPORT_ADVICE),
    Format("Protocol buffer", name_pattern=r"\.pb$", advice=_EXPORT_ADVICE),
    Format("Core ML", name_pattern=r"\.mlmodel$|\.ml(package|modelc)/.*\.bin$", advice=_EXPORT_ADVICE),
    Format("OpenVINO", name_pattern=r"openvino[^/]*\.bin$", advice=_EXPORT_ADVICE),
    Format("PaddlePaddle", name_pattern=r"\.pdi?params$", advice=_EXPORT_ADVICE),
    Format("Caffe", name_pattern=r"\.caffemodel$", advice=_EXPORT_ADVICE),
    Format("Lua Torch", name_pattern=r"\.t7$", advice=_EXPORT_ADVICE),
    Format("CatBoost and XGBoost", name_pattern=r"\.(cbm|ubj)$"),
    Format("joblib", name_pattern=r"\.joblib$", advice="Save the arrays with np.savez"),
)
FORMATS = {format.name: format for format in _TABLE if format.reader}
EXTENSIONS = tuple(extension for format in FORMATS.values() for extension in format.extensions)


def file_format(sample: FileHead) -> Format | None:
    """Returns the format of a file, or None if it is none of the formats that have a reader."""
    for format in FORMATS.values():
        if format.has_signature(sample.head) or (format.is_file and format.is_file(sample)):
            return format
    return None


def folder_format(names: Collection[str]) -> Format | None:
    """Returns the format of a folder that is one checkpoint as a whole, given the names of its files."""
    return next((format for format in FORMATS.values() if format.is_folder and format.is_folder(names)), None)


def why_not_read(path: str, head: bytes) -> str | None:
    """Returns the message for a file whose format has no reader, or None. A signature counts before a name."""
    unsupported = [format for format in _TABLE if not format.reader]
    matches = [format for format in unsupported if format.has_signature(head)]
    if not signatures.has_non_numeric_name(path):
        named = (format for format in unsupported if format.name_pattern)
        matches += [format for format in named if re.search(format.name_pattern, path, re.IGNORECASE)]
    return f"{matches[0].name} files are not read. {matches[0].advice}".removesuffix(". ") if matches else None


def output_format(file: TensorFile, path: str) -> Format:
    """Returns the format that the extension of the output `path` names, or else the input's format."""
    input_format, extension = FORMATS[file.format], os.path.splitext(path)[1].lower()
    if extension == os.path.splitext(file.path)[1].lower() or extension in input_format.extensions:
        return input_format
    for format in FORMATS.values():
        if extension in format.converts_to:
            return format
    if extension in (*EXTENSIONS, ".zarr") or why_not_read(path, b""):
        raise WriteError(f"{file.format} is not converted to {extension}. Write .safetensors, .npz, .npy or .h5")
    return input_format


def writer_of(format: Format) -> Any:
    """Returns the format's Writer class."""
    if not format.writer:
        raise WriteError(f"{format.name} is only read. Write another format, as with -o x.safetensors")
    return import_module(f"{__name__}.{format.writer}").Writer
