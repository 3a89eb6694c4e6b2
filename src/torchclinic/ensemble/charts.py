"""The figure of a history."""

from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from torchclinic._figures import BLUE, INK, RED, picture

if TYPE_CHECKING:
    from torchclinic.ensemble.history import History

_MOST_LINES = 50


@picture
def losses(history: "History") -> tuple[Figure, str]:
    figure = Figure()
    axes = figure.subplots()
    members, epochs = history.loss.shape[1], range(1, history.epochs + 1)
    shown = [m for m in range(members) if m not in history.diverged][:_MOST_LINES]
    style = {"linewidth": 0.8, "alpha": max(0.25, 1 - len(shown) / 25)}
    handles = []
    for label, values, colour, dash in (
        ("training", history.loss, BLUE, "--"),
        ("validation", history.validation_loss, RED, "-"),
    ):
        if values[:, shown].isfinite().any():
            marker = "o" if history.epochs == 1 else ""
            axes.plot(epochs, values[:, shown], dash + marker, color=colour, **style)  # type: ignore[arg-type]
            handles.append(Line2D([], [], color=colour, linestyle=dash, label=label))  # type: ignore[arg-type]
    if scored := [m for m in shown if history.best_epoch[m]]:
        best = history.best_epoch[scored], history.best_loss[scored]
        handles += axes.plot(*best, "v", color=INK, label="best epoch")
    title = f"{len(shown)} of {members} members" if len(shown) < members else "Every member"
    axes.set(title=title, xlabel="epoch", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(handles=handles)
    return figure, "The members' losses, epoch by epoch."
