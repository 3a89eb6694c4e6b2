"""Figures for chapter 03: masks and speed-ups."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from torchclinic._core.figures import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    MARKERS,
    RED,
    WIDTH,
    picture,
)
from torchclinic.profiling import Comparison, Timing


@picture
def kernel_before_and_after(before: Tensor, after: Tensor) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 2.9))
    panels = figure.subplots(1, 2)
    largest = before.abs().max().item()
    titles = ("One kernel of conv1", "Pruned: crosses are zeros")
    for axes, title, kernel in zip(panels, titles, (before, after), strict=True):
        values = kernel.detach().cpu().numpy()
        image = axes.imshow(values, cmap="RdBu", vmin=-largest, vmax=largest)
        axes.scatter(*np.nonzero(values == 0)[::-1], marker="x", color=INK, s=50)
        axes.set(title=title, xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    figure.colorbar(image, ax=panels, label="weight")
    return figure, "A kernel before and after pruning. Its smallest weights have become zeros."


def _interval(axes: Axes, timing: Timing, y: float, style: int, label: str | None = None) -> None:
    axes.hlines(y, *timing.interval, color=COLOURS[style])
    axes.plot(timing.speedup, y, MARKERS[style], color=COLOURS[style], markersize=6, label=label)
    axes.annotate(
        f"{timing.speedup:.2f}x",
        (timing.interval[1], y),
        xytext=(7, 0),
        textcoords="offset points",
        va="center",
        fontsize=9,
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
    )


@picture
def speedups(races: Mapping[str, Comparison], *, title: str) -> tuple[Figure, str]:
    """Each candidate's speed-up and interval, in one or more races between the same candidates."""
    baseline, *names = next(iter(races.values()))
    figure = Figure(figsize=(WIDTH, 1.2 + len(names) * (0.25 + 0.2 * len(races))))
    axes = figure.subplots()
    for style, (race, comparison) in enumerate(races.items()):
        for row, name in enumerate(names):
            offset = 0.36 * (style - (len(races) - 1) / 2)
            _interval(axes, comparison[name], row + offset, style, None if row else race)
    axes.axvline(1, color=GREY, linewidth=1, zorder=0)
    widest = max(race[name].interval[1] for race in races.values() for name in names)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, xlim=(0, max(1.5, 1.15 * widest)), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel(f"speed-up over {baseline}, with its 99% interval (right is faster)")
    axes.legend(title="input", loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, f"{title}. Measured speed-ups over {baseline} of: {'; '.join(names)}."


@picture
def single_runs(ratios: Mapping[str, Sequence[float]], careful: Timing) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 2.4))
    axes = figure.subplots()
    for row, values in enumerate(ratios.values()):
        spread = np.linspace(-0.15, 0.15, len(values))
        axes.scatter(values, row + spread, color=RED, marker="s", alpha=0.7, s=22)
    _interval(axes, careful, len(ratios), 0)
    axes.axvline(1, color=GREY, linewidth=1, zorder=0)
    names = [f"single runs, {name}" for name in ratios]
    axes.set_yticks(range(len(ratios) + 1), [*names, "warm, in turns, repeated"])
    axes.set(title="ResNet-152, measured three ways", ylim=(len(ratios) + 0.5, -0.5))
    axes.set_xlabel("apparent speed-up of the pruned model")
    axes.margins(x=0.15)
    return figure, "Apparent speed-ups from single cold runs, beside one careful measurement."


@picture
def accuracy_against_latency(
    latency: Comparison, accuracy: Mapping[str, float]
) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 3.6))
    axes = figure.subplots()
    points = {name: (timing.seconds * 1e3, accuracy[name]) for name, timing in latency.items()}
    shrunk = [point for name, point in points.items() if name != "masked"]
    axes.plot(*zip(*shrunk, strict=True), "o-", color=BLUE, label="channels kept,\nfine-tuned")
    axes.plot(*points["masked"], "s", color=RED, markersize=7, label="dense, then masked")
    for name, point in points.items():
        text = name.split()[0]
        axes.annotate(text, point, xytext=(5, -13), textcoords="offset points", fontsize=9)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0.12, y=0.15)
    axes.set_xlim(left=0)
    axes.set(title="Up and to the left is better", ylabel="validation accuracy")
    axes.set_xlabel("milliseconds for a batch of 256")
    axes.grid()
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, f"Accuracy against measured latency for: {'; '.join(points)}."
