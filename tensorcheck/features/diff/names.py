"""Decides by their names which tensors of the two sides belong together."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tensorcheck.core.errors import UsageError
from tensorcheck.core.findings import Fate, Item, failed, having
from tensorcheck.core.selection import Selected, Selection
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.features.diff.compared import Unpaired
from tensorcheck.inspection.inputs import Inputs, unmatched_includes, unselected_note

MAX_NAMES_SEARCHED = 2000  # From each side, when looking for a prefix to suggest. More would only be slower.
MAX_PREFIX_PARTS = 3  # A suggested prefix has at most this many parts, as "base_model.model.module." does.
MAX_PREFIXES_PER_ENDING = 4  # An ending such as "weight" has a prefix in every layer. This keeps the search linear.
MIN_SHARE_MATCHED = 0.5  # A prefix is suggested if it pairs this share of the smaller side's unpaired tensors.


class Side(NamedTuple):
    label: str  # How messages name it: its path, or "a" or "b" for values in memory.
    inputs: Inputs


class Matched(NamedTuple):
    """Each side's selected tensors, under names that are equal for the tensors that belong together."""

    a: dict[str, Selected]
    b: dict[str, Selected]
    inventory: list[Item]  # The fate of everything else.
    notes: list[str]


class _Named(NamedTuple):
    name: str  # The name to match by, after --strip-prefix and --rename.
    file: TensorFile
    tensor: Tensor


def match_by_name(a: Side, b: Side, prefixes: Sequence[str], renames: Sequence[tuple[str, str]]) -> Matched:
    """Gives both sides' tensors common names, and selects among them. `renames` are pairs of a regex and its text."""
    parts = _quantization_parts(a) | _quantization_parts(b)
    in_a, in_b = _renamed(_without_prefixes(a, prefixes, parts), _without_prefixes(b, prefixes, parts), renames)
    in_b = _renamed_by_checkpoint_key(_renamed_for_single_tensors(in_b, in_a), in_a)
    inventory = [*a.inputs.others(), *b.inputs.others()]
    for tensor, file in parts.items():
        inventory.append(Item(Fate.LEFT_OUT, file.path, tensor.name, "compared as a part of its quantized tensor"))
    wanted, errors = _select(in_a + in_b, a.inputs.selection)
    if not having(Fate.FAILED, inventory):
        inventory += errors
    # If a folder has one name in several files, the file's path becomes a part of the name.
    repeated = {
        name for side in (in_a, in_b) for name, count in Counter(each.name for each in side).items() if count > 1
    }
    has_folder = len(a.inputs.files) + len(b.inputs.files) > 2
    matched = Matched({}, {}, inventory, unselected_note({each.name for each in in_a + in_b}, len(wanted)))
    for inputs, side, selected in ((a.inputs, in_a, matched.a), (b.inputs, in_b, matched.b)):
        for name, file, tensor in side:
            key = f"{inputs.files[file].relative}:{name}" if name in repeated and has_folder else name
            if name not in wanted:
                inventory.append(Item(Fate.LEFT_OUT, file.path, tensor.name, "not selected"))
            elif selected.setdefault(key, Selected(file, tensor, [tensor], opted_in=False)).tensor is not tensor:
                inventory.append(failed(file.path, tensor.name, f"two tensors are both named {key}"))
    return matched


def _select(tensors: Sequence[_Named], selection: Selection) -> tuple[set[str], list[Item]]:
    """The common names that the globs select by either side's spelling, and an error for each unused --include."""
    spellings = [(name, spelling) for name, _, tensor in tensors for spelling in (name, tensor.name, *tensor.aliases)]
    included = {name for name, spelling in spellings if selection.selects(spelling)}
    excluded = {name for name, spelling in spellings if selection.excludes(spelling)}
    return included - excluded, unmatched_includes(selection, [spelling for _, spelling in spellings])


def _quantization_parts(side: Side) -> dict[Tensor, TensorFile]:
    """The scales, zero points and the like that are already a part of some tensor's decoded values."""
    tensors = [(file, tensor) for file in side.inputs.files for tensor in file.tensors]
    names = {name for _, tensor in tensors if tensor.encoded for name in tensor.encoded.parts}
    return {tensor: file for file, tensor in tensors if tensor.role == "encoding" and tensor.name in names}


def _without_prefixes(side: Side, prefixes: Sequence[str], left_out: Collection[Tensor]) -> list[_Named]:
    return [
        _Named(reduce(str.removeprefix, prefixes, tensor.decoded_name), file, tensor)
        for file in side.inputs.files
        for tensor in file.tensors
        if tensor not in left_out
    ]


def _renamed(
    in_a: list[_Named], in_b: list[_Named], renames: Sequence[tuple[str, str]]
) -> tuple[list[_Named], list[_Named]]:
    """Applies --rename. Either side may have the old names, so a name in B stays if it matches a new name in A."""
    if not renames:
        return in_a, in_b
    for pattern, text in renames:
        try:
            re.sub(pattern, text, "")  # Raises for a bad regex, and for a bad reference to a group.
        except (re.error, IndexError) as error:
            raise UsageError(f"cannot rename '{pattern}' to '{text}': {error}") from None

    def rename(named: _Named) -> _Named:
        return named._replace(name=reduce(lambda name, pair: re.sub(pair[0], pair[1], name), renames, named.name))

    in_a = list(map(rename, in_a))
    names_in_a = {each.name for each in in_a}
    return in_a, [each if each.name in names_in_a else rename(each) for each in in_b]


def _renamed_for_single_tensors(in_b: list[_Named], in_a: list[_Named]) -> list[_Named]:
    """B with A's names, if each side is one tensor or one .npy file. There a name is only that of the file."""
    if len(in_a) == len(in_b) == 1:
        return [in_b[0]._replace(name=in_a[0].name)]
    files_a, files_b = (list({each.file for each in side}) for side in (in_a, in_b))
    if not all(len(files) == 1 and files[0].format == "npy" for files in (files_a, files_b)):
        return in_b
    stem_b = re.compile(rf"^{re.escape(files_b[0].stem)}(?=\.|$)")  # The fields of a record are named STEM.FIELD.
    return [each._replace(name=stem_b.sub(lambda _: files_a[0].stem, each.name)) for each in in_b]


def _renamed_by_checkpoint_key(in_b: list[_Named], in_a: list[_Named]) -> list[_Named]:
    """B with A's names, where only the checkpoint keys agree.

    Keras numbers the names of its variables anew for each model, but TensorFlow restores them by key.
    """

    def unmatched_by_key(side: list[_Named], other: list[_Named]) -> dict[str, _Named]:
        names = {each.name for each in other}
        return {each.tensor.key: each for each in side if each.tensor.key and each.name not in names}

    only_a, only_b = unmatched_by_key(in_a, in_b), unmatched_by_key(in_b, in_a)
    names = {only_b[key].tensor: only_a[key].name for key in only_a.keys() & only_b.keys()}
    return [each._replace(name=names[each.tensor]) if each.tensor in names else each for each in in_b]


def prefix_advice(unpaired: Sequence[Unpaired]) -> list[str]:
    """A note with the --strip-prefix flags that would pair most of these tensors, if there are such flags."""
    only_a = [each.name for each in unpaired if not each.is_reference][:MAX_NAMES_SEARCHED]
    only_b = [each.name for each in unpaired if each.is_reference][:MAX_NAMES_SEARCHED]
    prefixes_in_b: dict[str, list[str]] = {}  # By the rest of the name.
    for prefix, rest in _splits(only_b):
        prefixes_in_b.setdefault(rest, []).append(prefix)
    matches = Counter(
        (prefix_a, prefix_b)
        for prefix_a, rest in _splits(only_a)
        for prefix_b in prefixes_in_b.get(rest, ())[:MAX_PREFIXES_PER_ENDING]
    )
    best = max(matches, key=lambda pair: (matches[pair], -len("".join(pair))), default=None)  # The shortest wins a tie.
    if best is None or matches[best] < MIN_SHARE_MATCHED * min(len(only_a), len(only_b)):
        return []
    flags = [f"--strip-prefix {shlex.quote(prefix)}" for prefix in sorted(best, key=len, reverse=True) if prefix]
    return [f"The names differ by a prefix. To match them, pass {' '.join(flags)}"]


def _splits(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each way to cut each name into a prefix, which may be empty, and the rest."""
    for name in names:
        cuts = [at + 1 for at, char in enumerate(name) if char in "./"][:MAX_PREFIX_PARTS]
        yield from ((name[:cut], name[cut:]) for cut in (0, *cuts))
