"""Draws a run's norms over its steps, with matplotlib."""

import math
from itertools import pairwise
from typing import Any

from tensorcheck.core import extras
from tensorcheck.core.report import Report
from tensorcheck.jobs.timeline.results import Timeline
from tensorcheck.render.page import inert
from tensorcheck.render.views.timeline import label, most_telling

_NAMED, _DRAWN = 5, 300


def require() -> None:
    extras.require("matplotlib", "plot", "--plot")


def draw(report: Report[Timeline], path: str, format: str) -> None:
    from matplotlib.figure import Figure

    checkpoints = report.body.checkpoints
    steps = [each.step for each in checkpoints if each.step is not None]
    numbered = len(steps) == len(checkpoints) and all(a < b for a, b in pairwise(steps))
    x = steps if numbered else list(range(1, len(checkpoints) + 1))
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    for rank, series in enumerate(most_telling(report.body.series)[:_DRAWN]):
        norms = [
            math.nan if bad or not norm else min(norm, 1e300)
            for norm, bad in zip(series.l2, series.nonfinite, strict=True)
        ]
        # A dollar would start mathematics, and an underscore in front would hide the name.
        named: dict[str, Any] = {"label": " " + inert(label(series)).replace("$", r"\$"), "marker": ".", "zorder": 3}
        axes.plot(x, norms, **(named if rank < _NAMED else {"color": "0.8", "linewidth": 0.7}))
    marks = {"resume from here": [each.path == report.body.timeline.last_clean for each in checkpoints[:-1]]}
    marks |= {
        text: [each.status == status for each in checkpoints]
        for status, text in (("warning", "first warning"), ("nonfinite", "first NaN or Inf"))
    }
    for (text, found), colour in zip(marks.items(), ("green", "orange", "red"), strict=True):
        if any(found):
            axes.axvline(x[found.index(True)], color=colour, linestyle="--", label=text)
    axes.set(yscale="log", xlabel="step" if numbered else "checkpoint", ylabel="L2 norm")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    figure.savefig(path, dpi=130, format=format)
