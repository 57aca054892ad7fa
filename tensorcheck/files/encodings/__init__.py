"""Decodes stored tensors, such as packed or quantized ones, into the values that they mean, for every file format."""

import re
from collections.abc import Sequence

from tensorcheck.core import words
from tensorcheck.core.tensor import NOT_UNDERSTOOD, TensorFile

_QUANTIZED_NAME = re.compile(r"scale|quant_state|\.SCB|qweight|_packed|qdata|\.W_q|codebook|\.absmax")


def decode(files: Sequence[TensorFile], *, as_stored: bool) -> None:
    """Replaces each tensor of codes in the files of one model by a tensor of the same name that has its values."""
    for file in files:
        _mark_random_state(file)
        apply_conventions(file, as_stored=as_stored)
        for graph in (file.origin or ()) if file.format == "onnx" else ():
            from tensorcheck.files.encodings import onnx

            onnx.decode(file, *graph)
    if not as_stored and any(map(_may_be_quantized, files)):
        from tensorcheck.files.encodings import quantized

        quantized.decode(files)
    for file in files:
        if opaque := [tensor.name for tensor in file.tensors if tensor.is_opaque]:
            file.notes.append(
                f"{file.path}: these tensors are measured as stored, because they are {NOT_UNDERSTOOD}: "
                f"{words.listing(opaque, most=3)}"
            )


def apply_conventions(file: TensorFile, *, as_stored: bool) -> None:
    """Applies the CF conventions to a file's variables, if it has any and they are not applied yet."""
    if not file.has_conventions_applied and any(tensor.attributes is not None for tensor in file.tensors):
        from tensorcheck.files.encodings import cf

        cf.decode(file, as_stored=as_stored)
        file.has_conventions_applied = True


def _mark_random_state(file: TensorFile) -> None:
    """Gives the integers in a file such as rng_state.pth the role "counter", which their own names do not show."""
    if re.match(r"(rng|random)_states?(_\d+)?$", file.stem):
        for tensor in file.tensors:
            if not tensor.dtype.inexact:
                tensor.role = "counter"


def _may_be_quantized(file: TensorFile) -> bool:
    """A quick test of names and dtypes, which spares most scans from importing the quantized layouts."""
    if file.is_netcdf:
        return False
    has_codes = any(tensor.dtype.bits <= 8 and tensor.name.endswith("weight") for tensor in file.tensors)
    return has_codes or bool(_QUANTIZED_NAME.search("\n".join([tensor.name for tensor in file.tensors])))
