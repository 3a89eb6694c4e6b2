"""Figures for chapter 05: where a search looks, and what it stops."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from torchclinic._core.figures import BLUE, GREY, INK, RED, SKY, WIDTH, picture


@picture
def coverage(
    counts: Mapping[str, Mapping[tuple[int, int], int]], widths: Sequence[int], sizes: Sequence[int]
) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 2.8))
    for axes, (name, tried) in zip(figure.subplots(1, len(counts)), counts.items(), strict=True):
        cells = np.array([[tried.get((width, size), 0) for width in widths] for size in sizes])
        axes.imshow(cells, cmap="Blues", vmin=0, vmax=6, origin="lower", aspect="auto")
        for (row, column), count in np.ndenumerate(cells):
            text = {0: "never", 1: "once", 2: "twice"}.get(int(count), f"{count} times")
            axes.text(column, row, text, ha="center", va="center", color=INK if count else RED)
        axes.set_xticks(range(len(widths)), map(str, widths))
        axes.set_yticks(range(len(sizes)), map(str, sizes))
        axes.set(title=name, xlabel="width", ylabel="batch size")
    return figure, f"How often each combination was tried by {' and by '.join(counts)}."


@picture
def halving(curves: Sequence[Sequence[float]], epochs: int) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 3.8))
    axes = figure.subplots()
    for curve in curves:
        finished = len(curve) == epochs
        colour, steps = (BLUE if finished else GREY), range(1, len(curve) + 1)
        axes.plot(steps, curve, color=colour, linewidth=1.3 if finished else 0.8)
        if not finished:
            axes.plot(len(curve), curve[-1], "x", color=RED, markersize=6)
    handles = [
        Line2D([], [], color=BLUE, label="ran to the end"),
        Line2D([], [], color=GREY, linewidth=0.8, marker="x", mec=RED, label="stopped by ASHA"),
    ]
    axes.legend(handles=handles, loc="lower right")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(title="Every trial's learning curve", xlabel="epoch", ylabel="validation accuracy")
    return figure, "Learning curves of all trials. Most end early, marked with a cross."


@picture
def grid_against_random(
    plans: Mapping[str, Sequence[tuple[float, float]]],
    rates: Sequence[float],
    accuracies: Sequence[float],
) -> tuple[Figure, str]:
    """Each plan's (learning rate, width) points, and where they fall on the measured curve."""
    figure = Figure(figsize=(WIDTH, 4.0))
    panels = figure.subplots(2, len(plans), sharex=True, sharey="row")
    for (above, below), (name, plan) in zip(panels.T, plans.items(), strict=True):
        tried, widths = np.array(plan).T
        above.semilogx(rates, accuracies, color=GREY)
        above.plot(tried, np.interp(np.log(tried), np.log(rates), accuracies), "o", color=RED)
        above.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        above.set_title(f"{name}: {len(plan)} trials")
        below.loglog(tried, widths, "o", color=BLUE)
        below.set_yticks([16, 64, 256], ["16", "64", "256"])
        below.minorticks_off()
        below.set_xlabel("learning rate")
    panels[0, 0].set_ylabel("accuracy")
    panels[1, 0].set_ylabel("second width")
    return figure, "A grid's trials fall on three points of the curve, and random ones on nine."


@picture
def bayesian_step(
    rates: np.ndarray,
    accuracies: Sequence[float],
    visited: Sequence[int],
    mean: np.ndarray,
    doubt: np.ndarray,
) -> tuple[Figure, str]:
    """The surrogate that chose the last of the `visited` positions."""
    figure = Figure()
    axes = figure.subplots()
    *known, chosen = visited
    band = {"color": SKY, "alpha": 0.3, "linewidth": 0, "label": "its doubt"}
    axes.semilogx(rates, accuracies, ":", color=GREY, label="the truth, unseen")
    axes.plot(rates, mean, color=BLUE, label="the surrogate's guess")
    axes.fill_between(rates, mean - 2 * doubt, mean + 2 * doubt, **band)  # type: ignore[arg-type]
    axes.plot(rates[known], np.array(accuracies)[known], "o", color=INK, label="trials so far")
    axes.axvline(rates[chosen], color=RED, linestyle="--", label="try here next")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(title="Choosing the sixth trial", xlabel="learning rate", ylabel="accuracy")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, "A surrogate model of accuracy. The next trial goes where its band is highest."
