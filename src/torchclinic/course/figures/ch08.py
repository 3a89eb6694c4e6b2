"""Figures for chapter 08: searches on one budget, and across a crash."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from torchclinic._core.figures import BLUE, COLOURS, DASHES, MARKERS, PALE, RED, WIDTH, picture


@picture
def best_so_far(curves: Mapping[str, Sequence[float]], error: float) -> tuple[Figure, str]:
    """A band marks what lies within two standard errors of the best score of all."""
    figure = Figure(figsize=(WIDTH, 3.8))
    axes = figure.subplots()
    top = max(curve[-1] for curve in curves.values())
    for index, (name, curve) in enumerate(curves.items()):
        style = {"color": COLOURS[index], "linestyle": DASHES[index], "marker": MARKERS[index]}
        epochs = range(1, len(curve) + 1)
        axes.plot(epochs, curve, label=name, markevery=(index, 9), drawstyle="steps-post", **style)  # type: ignore[arg-type]
    axes.axhspan(top - 2 * error, top, color=PALE, zorder=0, label="two standard errors")
    axes.set(title="One space, one budget, one seed", ylim=(top - 0.15, top + 0.01))
    axes.set(xlabel="epochs spent, over all trials", ylabel="best validation accuracy so far")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, "Best accuracy against epochs spent, for each search method. They end close."


@picture
def resumed(trials: Mapping[str, tuple[int, int]]) -> tuple[Figure, str]:
    """For each trial, the epochs that survived the crash, and its epochs in all."""
    figure = Figure(figsize=(WIDTH, 1.2 + 0.36 * len(trials)))
    axes = figure.subplots()
    kept, later = [a for a, _ in trials.values()], [b - a for a, b in trials.values()]
    axes.barh(list(trials), kept, 0.6, color=BLUE, label="before the kill")
    axes.barh(list(trials), later, 0.6, left=kept, color=RED, ec="white", hatch="//", label="after")
    axes.invert_yaxis()
    axes.set(title="Who trained which epochs", xlabel="epoch")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, "Finished trials are kept, and running ones go on from a checkpoint."
