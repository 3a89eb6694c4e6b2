"""Boxes and arrows, for figures that explain a mechanism."""

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.text import Text

from torchclinic._core.figures import BLUE, INK, WIDTH


def canvas(height: float, title: str) -> tuple[Figure, Axes]:
    """An empty figure, `height` inches tall, whose coordinates run from 0 to 1 both ways."""
    figure = Figure(figsize=(WIDTH, height))
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(0, 1), title=title)
    axes.set_axis_off()
    return figure, axes


def box(axes: Axes, x: float, y: float, text: str, colour: str = BLUE) -> Text:
    """A rounded box centred on (x, y)."""
    frame = {"boxstyle": "round,pad=0.5", "facecolor": to_rgba(colour, 0.13), "edgecolor": colour}
    return axes.text(x, y, text, ha="center", va="center", bbox=frame, parse_math=False)


def arrow(
    axes: Axes, start: Text, end: Text, label: str = "", colour: str = INK, dashed: bool = False
) -> None:
    """An arrow from the edge of one box to the edge of another."""
    (x0, y0), (x1, y1) = start.get_position(), end.get_position()
    line = {
        "arrowstyle": "-|>",
        "color": colour,
        "linestyle": "--" if dashed else "-",
        "patchA": start.get_bbox_patch(),
        "patchB": end.get_bbox_patch(),
    }
    axes.annotate("", xy=(x1, y1), xytext=(x0, y0), arrowprops=line)
    if label:
        upright = x0 == x1
        axes.annotate(
            label,
            ((x0 + x1) / 2, (y0 + y1) / 2),
            xytext=(6, 0) if upright else (0, 4),
            textcoords="offset points",
            ha="left" if upright else "center",
            va="center" if upright else "bottom",
            fontsize=9,
            color=colour,
        )
