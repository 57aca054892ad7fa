"""The entries, `totals` and `files` of a report."""

from collections.abc import Collection, Iterable

from tensorcheck.checks.values import Examined
from tensorcheck.core.entries import Bin, FileEntry, Skipped, TensorEntry, Totals
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Norm, Number
from tensorcheck.measure.probes import Measured


def entry_of(tensor: Tensor, measured: Measured) -> TensorEntry:
    stats, _, counts = measured
    low, high, absmax, mean, std, l2 = stats.summary()
    return TensorEntry(
        name=tensor.name,
        role=tensor.role,
        dtype=tensor.dtype.name,
        shape=list(tensor.shape),
        elements=tensor.size,
        nan=stats.nan,
        posinf=stats.posinf,
        neginf=stats.neginf,
        missing=stats.missing,
        unwritten=tensor.gaps.size if tensor.gaps and not tensor.gaps.are_values else 0,
        zeros=stats.zeros,
        subnormal=stats.subnormal,
        min=low,
        max=high,
        absmax=absmax,
        mean=mean,
        std=std,
        l2=l2,
        first_nonfinite=None,
        stored_as=tensor.stored_as,
        encoding=tensor.encoding,
        histogram=None if counts is None else [Bin(*pair) for pair in sorted(counts.items())],
    )


def global_norm(examined: Iterable[Examined]) -> Number:
    return Norm.over([seen.stats for seen in examined if seen.each.is_clipped]).value


def totals(examined: Collection[Examined]) -> Totals:
    entries = [seen.entries[0] for seen in examined]
    return Totals(
        tensors=len(entries),
        elements=sum(entry.elements for entry in entries),
        nan=sum(entry.nan for entry in entries),
        posinf=sum(entry.posinf for entry in entries),
        neginf=sum(entry.neginf for entry in entries),
        missing=sum(entry.missing for entry in entries),
        unwritten=sum(entry.unwritten for entry in entries),
        bytes=sum(seen.tensor.nbytes for seen in examined),
        l2=Norm.over([seen.stats for seen in examined if seen.each.tensor.dtype.inexact]).value,
        global_norm=global_norm(examined),
    )


def file_entries(files: Iterable[TensorFile], examined: Iterable[Examined]) -> list[FileEntry]:
    entries = {name: entry for seen in examined for name, entry in zip(seen.each.names, seen.entries, strict=True)}
    return [
        FileEntry(
            path=file.path,
            format=file.format,
            tensors=[entries[tensor] for tensor in file.tensors if tensor in entries],
            skipped=[Skipped(item.tensor or "", item.message) for item in file.skipped],
        )
        for file in files
    ]
