"""MATLAB's own names for what a 7.3 file holds. Cells and struct arrays are references into a hidden group."""

from collections import deque
from typing import Any

import h5py
import numpy as np

from tensorcheck.core import limits
from tensorcheck.formats.hdf5.conventions import attributes_of, text

Name = tuple[str, str]  # As MATLAB writes it, and with slashes between the fields.


def names_by_address(file: Any) -> dict[int, Name]:
    """Such as `run.trials{2}` and `sensors(3).gain`."""
    names: dict[int, Name] = {}
    pending = deque((file[key], (key, key)) for key in _hard_links(file) if not key.startswith("#"))
    while pending:
        node, (dotted, slashed) = pending.popleft()
        kind = text(attributes_of(node.id), "MATLAB_class")
        if (address := h5py.h5o.get_info(node.id).addr) in names or not kind:
            continue
        names[address] = dotted, slashed
        limits.check("the number of cells", len(names) + len(pending), limits.TENSORS)
        if kind == "cell" and _holds_references(node):
            pending.extend((item, (f"{dotted}{{{at}}}", f"{slashed}{{{at}}}")) for at, item in _items(node))
        for key in _hard_links(node) if kind == "struct" and isinstance(node, h5py.Group) else ():
            if "MATLAB_class" in (field := node[key]).attrs:
                pending.append((field, (f"{dotted}.{key}", f"{slashed}/{key}")))
            elif _holds_references(field):
                pending.extend(
                    (item, (f"{dotted}({at}).{key}", f"{slashed}/{key}({at})")) for at, item in _items(field)
                )
    return names


def _hard_links(group: Any) -> list[str]:
    return [key for key in group if isinstance(group.get(key, getlink=True), h5py.HardLink)]


def _holds_references(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and not node.is_virtual and h5py.check_ref_dtype(node.dtype) is h5py.Reference


def _items(dataset: Any) -> list[tuple[str, Any]]:
    """With their indices, from 1. MATLAB's axes are HDF5's in reverse, and a vector has one index."""
    limits.check("the number of cells", dataset.size, limits.TENSORS)
    references, items = np.asarray(dataset[()]), []
    for position, index in enumerate(np.ndindex(references.shape), 1):
        at = (
            str(position)
            if references.size == max(references.shape, default=1)
            else ",".join(str(n + 1) for n in index[::-1])
        )
        if references[index]:
            items.append((at, dataset.file[references[index]]))
    return items
