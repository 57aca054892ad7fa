"""Turns measurements into a report's tensor entries, `totals` and `files`."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np

from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Norm
from tensorcheck.measure.probes import Measured
from tensorcheck.report.entries import Bin, By, Decoding, FileEntry, Skipped, TensorEntry, Totals

if TYPE_CHECKING:
    from tensorcheck.arrays.numerics.slices import Slices
    from tensorcheck.inspection.examine import Examined


def entry_of(tensor: Tensor, measured: Measured) -> TensorEntry:
    """A tensor's entry in a report. Its dtype and shape are as stored, and its statistics are of decoded values."""
    stats, _, distribution, slices, _ = measured
    unwritten = tensor.unwritten.size if tensor.unwritten else 0
    stored, decoded = tensor, None
    if encoded := tensor.encoded:
        stored, decoded = encoded.stored, Decoding(encoded.name, list(tensor.shape), encoded.label)
    # Arguments go by position, since keywords slow a scan of many small tensors by 5%.
    entry = TensorEntry(
        tensor.name, tensor.role, stored.dtype.name, list(stored.shape), tensor.size,
        stats.nan, stats.posinf, stats.neginf, stats.missing, unwritten, stats.zeros, stats.subnormal,
        *stats.summary(), None, tensor.stored_as, tensor.encoding, None, decoded,
    )  # fmt: skip
    if tensor.clock and stats.finite and tensor.dtype.bits <= 64:
        entry = entry._replace(dates=[tensor.clock.text(stats.low), tensor.clock.text(stats.high)])
    if distribution:
        histogram = [Bin(*pair) for pair in distribution.histogram.items()]
        entry = entry._replace(histogram=histogram, quantiles=distribution.quantiles)
    return entry._replace(by=_slice_statistics(tensor, slices)) if slices else entry


def _slice_statistics(tensor: Tensor, slices: "Slices") -> By:
    from tensorcheck.arrays.numerics.slices import Figure
    from tensorcheck.core import axes

    axis, table, names = slices.axis, slices.table, axes.names_of(tensor)
    nan, posinf, neginf, missing = table[Figure.NAN : Figure.ZEROS].astype(np.int64)
    unwritten, is_empty = tensor.size // max(tensor.shape[axis], 1) - slices.stored, table[Figure.FINITE] == 0
    low, high, mean, std = (np.ma.masked_array(row, is_empty) for row in table[: Figure.FINITE])
    return By(axis, nan, posinf, neginf, missing, unwritten, low, high, mean, std, names[axis] if names else None)


def totals(examined: Collection["Examined"]) -> Totals:
    """The sums over all tensors. `l2` covers all floats, and `global_norm` only those that a clip would change."""
    elements = nan = posinf = neginf = missing = unwritten = nbytes = 0
    floats, clipped = [], []
    for selected, tensor, stats, entries, *_ in examined:  # One loop, as there may be a million tensors.
        elements += tensor.size
        nan += stats.nan
        posinf += stats.posinf
        neginf += stats.neginf
        missing += stats.missing
        unwritten += entries[0].unwritten
        nbytes += tensor.stored_bytes
        if selected.tensor.dtype.inexact and tensor.role != "encoding":
            floats.append(stats)
            if selected.is_clipped:
                clipped.append(stats)
    l2 = Norm.over(floats).value
    global_norm = l2 if len(clipped) == len(floats) else Norm.over(clipped).value
    return Totals(len(examined), elements, nan, posinf, neginf, missing, unwritten, nbytes, l2, global_norm)


def file_entries(files: Iterable[TensorFile], examined: Collection["Examined"]) -> list[FileEntry]:
    """Each file with the entries of its examined tensors, in the file's own order."""
    entries = {name: seen.entries[at] for seen in examined for at, name in enumerate(seen.each.names)}
    return [
        FileEntry(
            path=file.path,
            format=file.format,
            tensors=[entries[tensor] for tensor in file.tensors if tensor in entries],
            skipped=[Skipped(item.tensor or "", item.message) for item in file.skipped],
        )
        for file in files
    ]
