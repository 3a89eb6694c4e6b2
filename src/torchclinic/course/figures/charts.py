"""Charts that several chapters use."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from torchclinic._core.figures import (
    BLUE,
    COLOURS,
    DASHES,
    GREY,
    INK,
    MARKERS,
    RED,
    WIDTH,
    picture,
)
from torchclinic.course.data import Images


@picture
def curves(
    series: Mapping[str, Sequence[float]],
    *,
    title: str,
    xlabel: str,
    ylabel: str,
    x: Sequence[float] | None = None,
    percent: bool = False,
    levels: Mapping[str, float] | None = None,
) -> tuple[Figure, str]:
    """A line for each series, against `x` or else 1, 2, 3. `levels` are labelled horizontals."""
    figure = Figure()
    axes = figure.subplots()
    for index, (label, values) in enumerate(series.items()):
        style = index % len(COLOURS)
        axes.plot(
            range(1, len(values) + 1) if x is None else x[: len(values)],
            values,
            label=label,
            color=COLOURS[style],
            linestyle=DASHES[style],
            marker=MARKERS[style],
            markevery=max(1, len(values) // 15),
        )
    for label, level in (levels or {}).items():
        axes.axhline(level, color=GREY, linewidth=1.2, linestyle=":", label=label)
    if all(value == int(value) for value in (() if x is None else x)):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(y=0.1)
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
    axes.grid(axis="y")
    if len(series) > 1 or levels:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, f"{title}. Lines of {ylabel} against {xlabel}: {'; '.join(series)}."


@picture
def bars(
    values: Mapping[str, float],
    *,
    title: str,
    xlabel: str,
    number_format: str = "{:,.1f}",
    highlight: Sequence[str] = (),
) -> tuple[Figure, str]:
    """A labelled horizontal bar for each value. Those named in `highlight` are red and hatched."""
    figure = Figure(figsize=(WIDTH, 1.1 + 0.36 * len(values)))
    axes = figure.subplots()
    drawn = axes.barh(list(values), list(values.values()), color=BLUE, height=0.65)
    for label, bar in zip(values, drawn, strict=True):
        if label in highlight:
            bar.set(facecolor=RED, edgecolor="white", hatch="//")
    axes.bar_label(drawn, [number_format.format(value) for value in values.values()], padding=4)
    if number_format.endswith("%}"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.tick_params(axis="y", length=0)
    axes.set(title=title, xlabel=xlabel)
    return figure, f"{title}. Bars of {xlabel}: {'; '.join(values)}."


@picture
def gallery(data: Images) -> tuple[Figure, str]:
    """The first training image of each class, for up to ten classes."""
    names = data.classes[:10]
    figure = Figure(figsize=(WIDTH, 1.05))
    for label, axes in enumerate(figure.subplots(1, 10)):
        axes.set_axis_off()
        if label < len(names):
            image = data.train.x[int((data.train.y == label).nonzero()[0])].cpu()
            image = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-6)
            axes.imshow(image.permute(1, 2, 0).squeeze(2), cmap="gray_r")
            axes.set_title(
                names[label], loc="center", fontsize=8, fontweight="normal", parse_math=False
            )
    return figure, f"One training image of each class: {', '.join(names)}."


@picture
def sweep(rates: Sequence[float], losses: Mapping[str, Sequence[float]]) -> tuple[Figure, str]:
    figure = Figure()
    axes = figure.subplots()
    for index, (name, values) in enumerate(losses.items()):
        axes.semilogx(rates, values, label=name, linestyle=DASHES[index], marker=MARKERS[index])
    lowest, rate = min(pair for row in losses.values() for pair in zip(row, rates, strict=True))
    axes.plot(rate, lowest, "o", markersize=13, fillstyle="none", color=INK, label="best")
    axes.set(title="Each line is one fit", xlabel="learning rate", ylabel="best validation loss")
    axes.legend()
    return figure, "Validation loss against learning rate. Each line is one ensemble."
