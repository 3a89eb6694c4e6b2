"""Figures for chapter 06: stacked models, and what stacking buys."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, StrMethodFormatter

from torchclinic._core.figures import (
    BLUE,
    COLOURS,
    DASHES,
    GREY,
    INK,
    RED,
    WIDTH,
    picture,
)
from torchclinic.course.figures.diagram import canvas
from torchclinic.profiling import Comparison


@picture
def stacking() -> tuple[Figure, str]:
    figure, axes = canvas(2.4, "vmap(forward, in_dims=(0, None))")
    piles = [
        (0.02, 5, BLUE, "weights\n30 x 172", "in_dims 0:\none slice for each member"),
        (0.38, 1, GREY, "x\n891 x 172", "in_dims None:\nshared by all"),
        (0.74, 5, RED, "logits\n891 x 2", "stacked again:\n5 x 891 x 2"),
    ]
    for left, count, colour, text, caption in piles:
        for depth in reversed(range(count)):
            corner = left + 0.014 * depth, 0.3 + 0.05 * depth
            for face in ("white", to_rgba(colour, 0.13)):
                axes.add_patch(Rectangle(corner, 0.19, 0.44, facecolor=face, edgecolor=colour))
        axes.text(left + 0.095, 0.52, text, ha="center", va="center")
        axes.text(left + 0.095, 0.12, caption, ha="center", va="center", fontsize=9)
    axes.text(0.325, 0.52, "and", ha="center", va="center")
    axes.annotate("", (0.72, 0.52), (0.59, 0.52), arrowprops={"arrowstyle": "-|>", "color": INK})
    axes.text(0.655, 0.57, "one call", ha="center", fontsize=9)
    return figure, "A stack of five weights and one shared input give a stack of five outputs."


@picture
def member_losses(history: Sequence[torch.Tensor]) -> tuple[Figure, str]:
    """`history` has one tensor for each epoch, with a loss for each member."""
    figure = Figure()
    axes = figure.subplots()
    for member, losses in enumerate(torch.stack(list(history)).T.tolist()):
        style = member % len(COLOURS)
        epochs = range(1, len(losses) + 1)
        axes.plot(epochs, losses, linestyle=DASHES[style], linewidth=1.2, label=f"member {member}")
    axes.set(title="Trained together", xlabel="epoch", ylabel="training loss")
    axes.grid(axis="y")
    axes.legend()
    return figure, "The training loss of each member, epoch by epoch."


@picture
def crossover(races: Mapping[int, Comparison]) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 3.2))
    times, gains = figure.subplots(1, 2, sharex=True)
    counts = list(races)
    for name, line, colour in (("loop", "s--", RED), ("vmap", "o-", BLUE)):
        milliseconds = [race[name].seconds * 1e3 for race in races.values()]
        times.loglog(counts, milliseconds, line, color=colour, label=name)
    timings = [race["vmap"] for race in races.values()]
    gains.loglog(counts, [timing.speedup for timing in timings], "o-", color=BLUE)
    gains.vlines(counts, *zip(*(timing.interval for timing in timings), strict=True), color=BLUE)
    gains.axhline(1, color=GREY, linewidth=1, linestyle=":", label="break-even")
    gains.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    times.set(title="One step for all members", ylabel="milliseconds")
    gains.set(title="Speed-up of vmap", ylabel="times faster than the loop")
    for axes in (times, gains):
        axes.set_xlabel("members")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.legend(loc="upper left")
    return figure, "Time and speed-up of vmap against a loop, as the members grow in number."


@picture
def overfitting(
    training: Sequence[torch.Tensor], validation: Sequence[torch.Tensor]
) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 3.6))
    axes = figure.subplots()
    epochs, held = range(1, len(training) + 1), torch.stack(list(validation)).cpu()
    axes.semilogx(epochs, torch.stack(list(training)).cpu(), color=BLUE, linewidth=0.6)
    axes.semilogx(epochs, held, color=RED, linewidth=0.4, alpha=0.5)
    lowest, position = held.min(dim=0)
    axes.plot(position + 1, lowest, "v", color=INK, markersize=6)
    for epoch, count in Counter((position + 1).tolist()).items():
        point = epoch, lowest.min().item()
        label = str(count) if count > 1 else ""
        axes.annotate(label, point, xytext=(0, 7), textcoords="offset points", ha="center")
    handles = [
        Line2D([], [], color=RED, label="validation"),
        Line2D([], [], color=BLUE, label="training"),
        Line2D(
            [], [], color=INK, marker="v", linestyle="", label="best epoch (of how many members)"
        ),
    ]
    axes.legend(handles=handles, loc="upper left")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set(title="The best comes early", xlabel="epoch (log scale)", ylabel="loss")
    return figure, "Training loss keeps falling, while validation loss turns upwards early."
