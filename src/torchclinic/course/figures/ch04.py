"""Figures for chapter 04: where memory goes, and who holds it."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from torchclinic._core.figures import BLUE, GREY, INK, PALE, RED, SKY, WIDTH, picture
from torchclinic.course.figures.diagram import arrow, box, canvas
from torchclinic.profiling import Comparison


@picture
def memory_through_steps(history: Sequence[int], moments: Mapping[str, int]) -> tuple[Figure, str]:
    """Live bytes after each allocation. `moments` says where in `history` each phase starts."""
    figure = Figure()
    axes = figure.subplots()
    edges = [0, *moments.values(), len(history)]
    # Every phase gets the same width, however many allocations it made.
    position = np.interp(range(len(history)), edges, range(len(edges)))
    mib = np.array(history) / 2**20
    axes.fill_between(position, mib, color=SKY, alpha=0.35, linewidth=0)
    axes.plot(position, mib, color=BLUE, linewidth=1.2)
    axes.set_xticks(np.arange(len(edges) - 1) + 0.5, ["build", *moments])
    axes.set_xticks(range(len(edges)), minor=True)
    axes.grid(axis="x", which="minor", color=GREY, linewidth=0.5)
    axes.tick_params(axis="x", length=0)
    axes.set(title="Two training steps with Adam", ylabel="MiB of live tensors")
    axes.set(xlim=(0, len(edges) - 1), ylim=(0, None))
    return figure, "Live tensor memory through building a model and two training steps."


@picture
def three_figures() -> tuple[Figure, str]:
    figure, axes = canvas(2.1, "Three figures for one card (a sketch, not to scale)")
    parts = [
        ("live tensors", 0.38, SKY),
        ("freed blocks,\nkept for reuse", 0.22, "#c4e4f7"),
        ("CUDA's own,\nother programs", 0.22, PALE),
        ("free", 0.175, "white"),
    ]
    readers = ["memory_allocated()", "memory_reserved()", "nvidia-smi and GPUtil"]
    left = 0.002
    for row, (name, width, colour) in enumerate(parts):
        axes.barh(0.78, width, 0.36, left, color=colour, edgecolor=GREY)
        axes.text(left + width / 2, 0.78, name, ha="center", va="center")
        left += width
        if row < len(readers):
            y = 0.48 - 0.19 * row
            span = {"arrowstyle": "|-|,widthA=0.3,widthB=0.3", "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", (0.002, y), (left, y), arrowprops={**span, "color": INK})
            axes.text(0.19, y, readers[row], ha="center", va="center", backgroundcolor="white")
    return figure, "Allocated memory is part of reserved memory, which is part of the driver's."


@picture
def graph_chain() -> tuple[Figure, str]:
    figure, axes = canvas(2.7, "What one number can hold")
    sums = [box(axes, x, 0.86, "+", GREY) for x in (0.14, 0.41, 0.68)]
    for number, node in enumerate(sums, start=1):
        x = node.get_position()[0]
        loss = box(axes, x, 0.53, f"loss {number}")
        arrow(axes, node, loss)
        arrow(axes, loss, box(axes, x, 0.14, f"all the activations\nof batch {number}", RED))
    for earlier, later in pairwise(sums):
        arrow(axes, later, earlier)
    arrow(axes, box(axes, 0.93, 0.86, "total"), sums[-1], "grad_fn")
    return figure, "The total holds each batch's loss, and each loss holds its activations."


@picture
def saving_and_cost(peaks: Mapping[str, float], timings: Comparison) -> tuple[Figure, str]:
    figure = Figure(figsize=(WIDTH, 3.1))
    memory, time = figure.subplots(1, 2, sharey=True)
    slowdowns = [1 / timings[name].speedup for name in peaks]
    for axes, values, colour, number in (
        (memory, list(peaks.values()), BLUE, "{:.1f}"),
        (time, slowdowns, RED, "{:.2f}x"),
    ):
        drawn = axes.barh(list(peaks), values, color=[GREY] + [colour] * (len(peaks) - 1))
        axes.bar_label(drawn, fmt=number, padding=3)
        axes.margins(x=0.25)
        axes.tick_params(axis="y", length=0)
    memory.set(title="What it needs", xlabel="peak MiB")
    time.set(title="How long it takes", xlabel="time, relative to no remedy")
    memory.invert_yaxis()
    return figure, f"Peak memory and relative time of: {'; '.join(peaks)}."
