"""Finds weights that an ONNX graph uses in another module than their own. Their serial names cannot show that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorcheck.core.boxes import Shape
from tensorcheck.core.errors import ReadError
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.features.diff.compared import Cause, Compared
from tensorcheck.features.diff.values.layouts import Layout
from tensorcheck.features.diff.values.search import distance_in, is_sure
from tensorcheck.features.diff.values.sketch import Sketches


def swapped_in_a_graph(pairs: Sequence[Compared], sketches: Sketches) -> Iterator[tuple[Compared, Cause]]:
    yield from _swapped([(pair, pair.a, pair.b.tensor) for pair in pairs], sketches)
    yield from _swapped([(pair, pair.b, pair.a.tensor) for pair in pairs], sketches)


def _swapped(
    matches: Sequence[tuple[Compared, Selected, Tensor]], sketches: Sketches
) -> Iterator[tuple[Compared, Cause]]:
    """Each match is a pair, its tensor in the graph, and the source's tensor whose values that one holds."""
    modules = {file: _modules_in(file) for file in {in_graph.file for _, in_graph, _ in matches}}
    if not any(modules.values()):
        return
    source = _SourceWeights(held for _, _, held in matches)
    uses = [(pair, modules[each.file].get(each.tensor.stored.name, ""), held) for pair, each, held in matches]
    in_place = {held for _, module, held in uses if held in source.of(module, held.shape)}
    for pair, module, held in uses:
        # A module's path may only resemble one of the source. Then that one's weight is in place elsewhere.
        expected = source.of(module, held.shape)
        if (
            expected
            and expected.isdisjoint(in_place)
            and not any(_are_alike(held, each, sketches) for each in expected)
        ):
            yield pair, Cause("other-tensor", f"the graph uses it in another module, {module}")


class _SourceWeights:
    """Looks weights up by their module's path. A wrapper may have added a prefix on either side."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._by_path, self._by_ending = defaultdict(set), defaultdict(set)
        for tensor in tensors:
            path = tensor.name.rpartition(".")[0]
            self._by_path[path, tensor.shape].add(tensor)
            for ending in _endings(path):
                self._by_ending[ending, tensor.shape].add(tensor)

    def of(self, module: str, shape: Shape) -> set[Tensor]:
        found = self._by_ending.get((module, shape)), *(self._by_path.get((each, shape)) for each in _endings(module))
        return next(filter(None, found), set())


def _modules_in(file: TensorFile) -> Mapping[str, str]:
    try:
        return file.modules()
    except ReadError:  # All values have been read. A damaged node only takes its name away.
        return {}


def _endings(path: str) -> list[str]:
    """For a.b.c these are a.b.c, b.c and c."""
    parts = path.split(".") if path else []
    return [".".join(parts[start:]) for start in range(len(parts))]


def _are_alike(a: Tensor, b: Tensor, sketches: Sketches) -> bool:
    """As tied weights are. Either may then stand for the other."""
    return is_sure(distance_in(Layout(), sketches[a], sketches[b]), sketches[a])
