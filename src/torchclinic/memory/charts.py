"""The memory tools' figures."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchclinic._core.figures import COLOURS, DASHES, GREY, INK, MARKERS, picture
from torchclinic._text import format_bytes

_HATCHES = ("", "//", "..", "", "xx")


def _unit(largest: float) -> tuple[str, int]:
    name = format_bytes(largest).split()[1]
    return name, 1024 ** ["B", "KiB", "MiB", "GiB", "TiB"].index(name)


@picture
def readings(series: Mapping[str, Sequence[int | None]]) -> tuple[Figure, str]:
    figure = Figure()
    axes = figure.subplots()
    unit, scale = _unit(max(value or 0 for values in series.values() for value in values))
    for index, (name, values) in enumerate(series.items()):
        heights = [math.nan if value is None else value / scale for value in values]
        style = {
            "marker": MARKERS[index],
            "linestyle": DASHES[index],
            "markevery": max(1, len(values) // 15),
        }
        axes.plot(range(1, len(values) + 1), heights, label=name, **style)  # type: ignore[arg-type]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Memory at each reading", xlabel="iteration", ylabel=unit, ylim=(0, None))
    axes.grid(axis="y")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, f"Memory at each iteration, as lines: {', '.join(series)}."


@picture
def stacked(timeline: Mapping[str, Sequence[int]], phases: Mapping[str, int]) -> tuple[Figure, str]:
    figure = Figure()
    axes = figure.subplots()
    totals = [sum(moment) for moment in zip(*timeline.values(), strict=True)]
    unit, scale = _unit(peak := max(totals))
    layers = [[value / scale for value in values] for values in timeline.values()]
    drawn = axes.stackplot(
        range(len(totals)), layers, labels=list(timeline), colors=COLOURS, step="post"
    )
    for layer, hatch in zip(drawn, _HATCHES, strict=False):
        layer.set(hatch=hatch, edgecolor="white", linewidth=0)
    axes.axhline(
        peak / scale, color=INK, linewidth=1, linestyle=":", label=f"peak: {format_bytes(peak)}"
    )
    edges = [*phases.values(), len(totals)]
    for edge in edges[1:-1]:
        axes.axvline(edge, color=GREY, linewidth=0.8)
    axes.set_xticks([(edges[n] + edges[n + 1]) / 2 for n in range(len(phases))], list(phases))
    axes.tick_params(axis="x", length=0)
    axes.set(title="One step, predicted", ylabel=unit, xlim=(0, max(1, len(totals) - 1)))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    return figure, f"Memory through one step, stacked by part. The peak is {format_bytes(peak)}."
