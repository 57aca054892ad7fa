"""Finds a run's checkpoints, and puts them in order."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorcheck.core import locations, words
from tensorcheck.core.inventory import Fate, Item
from tensorcheck.formats.discover import discover, inside, natural_key

_LAST = re.compile(r"last|latest|final", re.IGNORECASE)
_TRAINERS_OWN = re.compile(r"((pytorch_|adapter_)?model(-\d+-of-\d+)?|training_args)$")  # Beside every healthy run.
_NO_PLACE = "its name gives no place in the run. Name the checkpoints one by one to include it"
_SHARD = re.compile(r"-\d+-of-\d+")


def _name(path: str) -> str:
    """Without its extensions, one of which may be .h5."""
    return re.sub(r"(\.[A-Za-z]\w*)+$", "", os.path.basename(path.rstrip("/")))


def step_of(path: str) -> int | None:
    numbers = re.findall(r"(?:step|iter)\D{0,7}(\d+)", _name(path)) or re.findall(
        r"(?<![\d.])\d+(?![\d.])", _name(path)
    )
    return int(numbers[-1]) if numbers else None


class Order(NamedTuple):
    checkpoints: list[list[str]]  # Each one's paths: model_100.pt and optimizer_100.pt are one.
    inventory: list[Item]  # Of what lies beside them.
    notes: list[str]


def checkpoints(paths: Sequence[str], exclude_files: Sequence[str]) -> Order:
    """One folder stands for the numbered files and folders in it."""
    if len(paths) > 1 or paths[0].endswith(".json"):
        return Order(_in_order(paths), [], [])
    root, found = paths[0], discover(paths, exclude_files)
    held = [each.relative for each in (*found.files, *(second for second, _ in found.repeats)) if each.path != root]
    # A checkpoint folder whose save has only begun holds no tensor file yet, and must not be passed over.
    held += [each.relative for each in found.others if re.match(r"(checkpoint|step)\D*\d+/", each.relative)]
    children = {_child(root, relative) for relative in held}
    numbered = {child for child in children if re.search(r"\d", _SHARD.sub("", _name(child)))}
    if not numbered:
        return Order(_in_order(paths), [], [])
    placed = numbered | {child for child in children if _LAST.search(_name(child))}
    unplaced, folders = sorted(children - placed), tuple(child.rstrip("/") + "/" for child in placed)
    inventory = [
        Item(Fate.LEFT_OUT if _TRAINERS_OWN.match(_name(path)) else Fate.NOT_READ, path, None, _NO_PLACE)
        for path in unplaced
    ]
    inventory += [
        item for item in found.items if item.fate is Fate.NOT_READ and not f"{item.file}/".startswith(folders)
    ]
    notes = [f"Not checked, as their names give no place in the run: {words.listing(unplaced)}"] if unplaced else []
    return Order(_in_order(list(placed)), inventory, notes)


def _child(root: str, relative: str) -> str:
    """On the web, only a slash at the end says that it is a folder."""
    name, slash, _ = relative.partition("/")
    return inside(root, name + slash if locations.is_web(root) else name)


def _in_order(paths: Sequence[str]) -> list[list[str]]:
    """Names such as last.pt go to the end."""
    ordered = sorted(set(paths), key=natural_key)
    final = [path for path in ordered if step_of(path) is None and _LAST.search(_name(path))]
    ordered = [path for path in ordered if path not in final]
    if len({os.path.dirname(path.rstrip("/")) for path in ordered}) > 1 or None in map(_time, ordered):
        return [[path] for path in ordered + final]
    moments: dict[tuple[int, ...], list[str]] = {}
    for path in ordered:
        moments.setdefault(_time(path) or (), []).append(path)
    return [*(moments[time] for time in sorted(moments)), *([path] for path in final)]


def _time(path: str) -> tuple[int, ...] | None:
    """The epoch and the step, where the name leaves no doubt about them."""
    name = _name(path)
    stated = [
        int(found[1]) for word in ("epoch", "step|iter") if (found := re.search(rf"(?:{word})\D{{0,7}}(\d+)", name))
    ]
    numbers = re.findall(r"\d+", name)
    if stated:
        return tuple(stated)
    return (int(numbers[0]),) if len(numbers) == 1 else None
