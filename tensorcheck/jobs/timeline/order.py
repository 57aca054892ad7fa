"""Finds a run's checkpoints, and puts them in order."""

import os
import re
from collections.abc import Sequence

from tensorcheck.core import words
from tensorcheck.core.report import Report
from tensorcheck.formats.discover import discover, inside, natural_key

_LAST = re.compile(r"last|latest|final", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+")


def _name(path: str) -> str:
    """Without its extensions, one of which may be .h5."""
    return re.sub(r"(\.[A-Za-z]\w*)+$", "", os.path.basename(path.rstrip("/")))


def step_of(path: str) -> int | None:
    numbers = re.findall(r"(?:step|iter)\D{0,7}(\d+)", _name(path)) or re.findall(
        r"(?<![\d.])\d+(?![\d.])", _name(path)
    )
    return int(numbers[-1]) if numbers else None


def checkpoints(paths: Sequence[str], exclude_files: Sequence[str], report: Report) -> list[list[str]]:
    """Each checkpoint's paths: model_100.pt and optimizer_100.pt are one.

    One folder stands for the numbered files and folders in it. Names such as last.pt go to the end.
    """
    if len(paths) == 1:
        is_index = paths[0].endswith(".json")
        inputs = discover(paths, exclude_files)
        found = [*inputs.files, *(second for second, _ in inputs.repeats)]
        children = {inside(paths[0], inner.split("/")[0]) for path, inner in found if path != paths[0] and not is_index}
        # A checkpoint folder whose save has only begun holds no tensor file yet, and must not be passed over.
        children |= {
            inside(paths[0], inner.split("/")[0])
            for _, inner in inputs.others
            if re.match(r"(checkpoint|step)\D*\d+/", inner)
        }
        numbered = {child for child in children if re.search(r"\d", _SHARD.sub("", _name(child)))}
        if numbered:
            paths = [*numbered, *(child for child in children - numbered if _LAST.search(_name(child)))]
            if unplaced := sorted(children.difference(paths)):
                report.notes.append(f"Not checked, as their names give no place in the run: {words.listing(unplaced)}")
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
    return tuple(stated) if stated else (int(numbers[0]),) if len(numbers) == 1 else None
