"""The figure of a history."""

from collections.abc import Container

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchclinic._core.figures import BLUE, INK, RED, picture

_MOST_LINES = 50


@picture
def losses(
    loss: Tensor,
    validation_loss: Tensor,
    best_epoch: Tensor,
    best_loss: Tensor,
    diverged: Container[int],
) -> tuple[Figure, str]:
    figure = Figure()
    axes = figure.subplots()
    members, epochs = loss.shape[1], range(1, len(loss) + 1)
    shown = [m for m in range(members) if m not in diverged][:_MOST_LINES]
    style = {"linewidth": 0.8, "alpha": max(0.25, 1 - len(shown) / 25)}
    handles = []
    for label, values, colour, dash in (
        ("training", loss, BLUE, "--"),
        ("validation", validation_loss, RED, "-"),
    ):
        if values[:, shown].isfinite().any():
            marker = "o" if len(loss) == 1 else ""
            axes.plot(epochs, values[:, shown], dash + marker, color=colour, **style)  # type: ignore[arg-type]
            handles.append(Line2D([], [], color=colour, linestyle=dash, label=label))  # type: ignore[arg-type]
    if scored := [m for m in shown if best_epoch[m]]:
        best = best_epoch[scored], best_loss[scored]
        handles += axes.plot(*best, "v", color=INK, label="best epoch")
    title = f"{len(shown)} of {members} members" if len(shown) < members else "Every member"
    axes.set(title=title, xlabel="epoch", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(handles=handles)
    return figure, "The members' losses, epoch by epoch."
