"""Figures for chapter 09: the route to a small model, and where it ends."""

from collections.abc import Mapping
from itertools import pairwise

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from torchclinic._core.figures import COLOURS, MARKERS, PALE, RED, picture
from torchclinic.course.figures.diagram import arrow, box, canvas


@picture
def route() -> tuple[Figure, str]:
    figure, axes = canvas(1.4, "From a colleague's file to a model that you can ship")
    steps = ["load\nch. 02", "prune\nch. 03", "rebind\nch. 01", "budget\nch. 04", "tune\nch. 05"]
    boxes = [box(axes, 0.06 + 0.146 * index, 0.5, text) for index, text in enumerate(steps)]
    boxes += [box(axes, 0.79, 0.5, "distil\nnew", RED), box(axes, 0.935, 0.5, "prove\nch. 03")]
    for start, end in pairwise(boxes):
        arrow(axes, start, end)
    return figure, "Seven steps: load, prune, rebind, budget, tune, distil and prove."


@picture
def trade_off(models: Mapping[str, tuple[float, float]]) -> tuple[Figure, str]:
    """For each model its speed-up and accuracy. The first is the teacher."""
    figure = Figure()
    axes = figure.subplots()
    for index, (name, point) in enumerate(models.items()):
        axes.plot(*point, MARKERS[index], color=COLOURS[index], markersize=9, label=name)
    level = next(iter(models.values()))[1]
    axes.axhspan(level - 0.01, level + 0.01, color=PALE, zorder=0, label="teacher ± 1 point")
    axes.set(title="Faster, at what price?", xlabel="times as fast", ylabel="test accuracy")
    axes.set_xlim(left=0)
    axes.margins(y=0.25)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, "Test accuracy against speed for the teacher, the student and two controls."
