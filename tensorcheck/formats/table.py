"""The table of formats. A format is recognised by its content, and its module is imported only then."""

import os
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple

from tensorcheck.core.errors import ReadError, WriteError, cause_of
from tensorcheck.core.source import Store
from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.formats import accidents
from tensorcheck.formats.stores import Region, open_store

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Format(NamedTuple):
    name: str
    extensions: tuple[str, ...]  # Looked at in folders.
    recognises: Callable[[bytes, Store], bool]
    reader: str  # A module with read(file, region, options), or for a folder read(file, options).
    writer: str | None = None  # A module of `write` with a class Writer.
    converts_to: tuple[str, ...] = ()  # The extensions for which it is written from any other format.


def _is_hdf5(head: bytes, store: Store) -> bool:
    """A user block of 512 bytes, or twice that any number of times, may come before the signature."""
    offsets = (512 << power for power in range(32) if 512 << power < store.size)
    return head.startswith(HDF5_SIGNATURE) or any(store.read(at, 8) == HDF5_SIGNATURE for at in offsets)


def _zip_with(suffix: str, *, or_empty: bool = False) -> Callable[[bytes, Store], bool]:
    def recognises(head: bytes, store: Store) -> bool:
        if not head.startswith(b"PK\3\4"):
            return or_empty and head.startswith(b"PK\5\6")
        from tensorcheck.formats.archives import open_archive

        return any(name.endswith(suffix) for name in open_archive(Region.of(store)).namelist())

    return recognises


def _is_safetensors(head: bytes, store: Store) -> bool:
    return head[5:8] == b"\0\0\0" and head[8:].lstrip().startswith(b"{")


def _never(head: bytes, store: Store) -> bool:
    return False


def _is_pytorch(head: bytes, store: Store) -> bool:
    return head[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5") or _zip_with("data.pkl")(head, store)


_TORCH_EXTENSIONS = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar", ".ptl")
_HDF5_EXTENSIONS = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".nc", ".nc4", ".mat")

FORMATS = {
    format.name: format
    for format in [
        Format("npy", (".npy",), lambda head, _: head.startswith(b"\x93NUMPY"), "npy", "npy", (".npy",)),
        Format("safetensors", (".safetensors",), _is_safetensors, "safetensors", "safetensors", (".safetensors",)),
        Format("pytorch", _TORCH_EXTENSIONS, _is_pytorch, "pytorch", "pytorch"),
        Format("pickle", (), _never, "pytorch"),  # The reader tells it from an old checkpoint.
        Format("gguf", (".gguf",), lambda head, _: head.startswith(b"GGUF"), "gguf"),
        Format("npz", (".npz",), _zip_with(".npy", or_empty=True), "npz", "npz", (".npz",)),
        Format("keras", (".keras",), _zip_with("model.weights.h5"), "keras", "keras"),
        Format("zarr", (), _never, "zarr"),
        Format("pytorch-distributed", (), _never, "distributed"),
        Format("hdf5", _HDF5_EXTENSIONS, _is_hdf5, "hdf5.reader", "hdf5", (".h5", ".hdf5", ".hdf")),
    ]
}
EXTENSIONS = tuple(extension for format in FORMATS.values() for extension in format.extensions)


def folder_format(names: Collection[str]) -> str | None:
    """The format that a folder with these files is, as a whole."""
    if any(name in names for name in ("zarr.json", ".zarray", ".zgroup")):
        return "zarr"
    return "pytorch-distributed" if any(name.endswith(".distcp") for name in names) else None


def open_file(path: str, options: ReadOptions, whole_folder: str | None = None) -> TensorFile:
    """Describes a file's tensors. What goes wrong is among its `problems`, so that other files are still read."""
    file = TensorFile(path, "unknown")
    try:
        if whole_folder:
            file.format = whole_folder
            import_module(f"{__package__}.{FORMATS[whole_folder].reader}").read(file, options)
            return file
        file.store = store = open_store(path)
        head = store.read(0, 512)
        format = next((format for format in FORMATS.values() if format.recognises(head, store)), None)
        if format is None:
            raise ReadError(accidents.explain(path, head))
        file.format = format.name
        import_module(f"{__package__}.{format.reader}").read(file, Region.of(store), options)
        store.forget()
    except Exception as error:
        file.tensors.clear()
        file.fail(None, cause_of(error))
    return file


def output_format(file: TensorFile, path: str) -> str:
    """The format that an output's extension names, or else the input's."""
    extension = os.path.splitext(path)[1].lower()
    if extension == os.path.splitext(file.path)[1].lower() or extension in FORMATS[file.format].extensions:
        return file.format
    for format in FORMATS.values():
        if extension in format.converts_to:
            return format.name
        if extension in format.extensions:
            raise WriteError(f"{file.format} is not converted to {extension}. Write .safetensors, .npz, .npy or .h5")
    return file.format


def writer_of(format: str) -> Any:
    if (module := FORMATS[format].writer) is None:
        raise WriteError(f"{format} is only read. Write another format, as with -o x.safetensors")
    return import_module(f"{__package__}.write.{module}").Writer
