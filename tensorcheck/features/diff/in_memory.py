"""Prepares a side of a diff from what Python passes: arrays, models and containers."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcheck.arrays.frameworks.containers import Leaf, is_table, leaves, take_apart
from tensorcheck.arrays.frameworks.sparse import as_sparse, is_sparse
from tensorcheck.core.selection import Selection
from tensorcheck.features.diff.names import Side
from tensorcheck.files.formats import memory
from tensorcheck.inspection.inputs import Inputs


def side_in_memory(label: str, own: Any, other: Any, selection: Selection) -> Side:
    """The side that holds `own`, split and padded to match `other`, the opposite side. That may be a path."""
    counterparts = {leaf.name: leaf.value for leaf in _leaves_to_compare(other, own)}
    aligned = [_aligned_with_counterpart(leaf, counterparts.get(leaf.name)) for leaf in _leaves_to_compare(own, other)]
    has_coordinates = not counterparts or any(map(memory.is_labelled, counterparts.values()))
    return Side(label, Inputs.of(memory.read_leaves(aligned, with_coordinates=has_coordinates), selection))


def _leaves_to_compare(own: Any, other: Any) -> list[Leaf]:
    """The arrays in `own`. A table is split into its columns, unless the other side has a plain array there."""
    if isinstance(own, str | os.PathLike):
        return []
    plain_arrays = {leaf.path for leaf in leaves(take_apart(other, scope="saved")) if not _has_columns(leaf.value)}
    return leaves(take_apart(own, by_columns=lambda path: path not in plain_arrays, scope="saved"))


def _has_columns(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return os.path.isdir(value) or os.fspath(value).lower().endswith((".parquet", ".arrow", ".feather"))
    return is_table(value)


def _aligned_with_counterpart(leaf: Leaf, other: Any) -> Leaf:
    """Pads a sparse tensor with zeros where its counterpart has values, or makes it dense. Other leaves stay."""
    if not is_sparse(leaf.value) or other is None:
        return leaf
    own = as_sparse(leaf.value)
    if not is_sparse(other):
        return replace(leaf, value=own.dense()) if own.shape == np.shape(other) else leaf
    theirs = as_sparse(other)
    if own.indices.shape[1:] == theirs.indices.shape[1:]:
        return replace(leaf, value=own.with_zeros_at(theirs))
    return replace(leaf, value=own.dense()) if own.shape and own.shape == theirs.shape else leaf
