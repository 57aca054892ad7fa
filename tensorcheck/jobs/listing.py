"""The `totals` and `files` of a report."""

from collections.abc import Mapping, Sequence

from tensorcheck.core.report import Entry
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Norm
from tensorcheck.jobs.inputs import Selected
from tensorcheck.numerics.stats import Stats

_ADDED_UP = ("elements", "nan", "posinf", "neginf", "missing", "unwritten")


def global_norm(stats: Mapping[Selected, Stats]) -> Norm:
    return Norm.over([each_stats for each, each_stats in stats.items() if each.is_clipped])


def totals(stats: Mapping[Selected, Stats], entries: Mapping[Tensor, Entry]) -> Entry:
    """A tensor with several names counts once."""
    firsts = [entries[each.tensor] for each in stats]
    return {
        "tensors": len(firsts),
        **{field: sum([entry[field] for entry in firsts]) for field in _ADDED_UP},
        "bytes": sum([each.tensor.nbytes for each in stats]),
        "l2": Norm.over([each_stats for each, each_stats in stats.items() if each.tensor.dtype.inexact]).value,
        "global_norm": global_norm(stats).value,
    }


def add_other_names(each: Selected, entries: dict[Tensor, Entry]) -> None:
    for other in each.names[1:]:
        own = {"name": other.name, "shape": list(other.shape), "same_as": each.tensor.name}
        entries[other] = entries[each.tensor] | own


def file_entries(files: Sequence[TensorFile], entries: Mapping[Tensor, Entry]) -> list[Entry]:
    return [
        {
            "path": file.path,
            "format": file.format,
            "tensors": [entries[tensor] for tensor in file.tensors if tensor in entries],
            "skipped": [skipped._asdict() for skipped in file.skipped],
        }
        for file in files
    ]
