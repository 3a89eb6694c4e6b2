"""Figures for chapter 07: where an error is made, and where it is noticed."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure

from torchclinic._core.figures import BLUE, GREY, INK, RED, WIDTH, picture
from torchclinic.course.figures.diagram import arrow, box, canvas


@picture
def shape_flow(shapes: Mapping[str, tuple[int, ...]], wanted: int) -> tuple[Figure, str]:
    """`shapes` are those of one sample after each layer, and the next layer takes `wanted`."""
    figure, axes = canvas(1.5, "One image on its way through the model")
    texts = [f"{name}\n{' x '.join(map(str, shape))}" for name, shape in shapes.items()]
    width = 1 / (len(texts) + 1)
    boxes = [box(axes, (index + 0.5) * width, 0.5, text) for index, text in enumerate(texts)]
    boxes.append(box(axes, 1 - width / 2, 0.5, f"head takes\n{wanted}", RED))
    for index in range(len(texts)):
        is_last = index == len(texts) - 1
        arrow(axes, boxes[index], boxes[index + 1], colour=RED if is_last else INK, dashed=is_last)
    return figure, f"The shape after each layer. The last is not the {wanted} that the head takes."


@picture
def influence(maps: Mapping[str, torch.Tensor]) -> tuple[Figure, str]:
    """Each map has a row for each sample and a column for each step: true where it mattered."""
    figure = Figure(figsize=(WIDTH, 2.1))
    for axes, (title, mattered) in zip(figure.subplots(1, len(maps)), maps.items(), strict=True):
        axes.pcolormesh(
            mattered.cpu().float(), cmap="Greys", vmax=1.3, edgecolors="#cccccc", lw=0.3
        )
        axes.invert_yaxis()
        axes.set(title=title, xlabel="step of the sequence", ylabel="sample in the batch")
        axes.set_yticks([0.5, len(mattered) - 0.5], ["first", "last"])
    return figure, (
        "The inputs that affect the last sample's output: the last step of every sample without "
        "batch_first, and every step of its own with it."
    )


@picture
def queue() -> tuple[Figure, str]:
    figure, axes = canvas(2.3, "Python runs ahead of the card (a sketch)")
    axes.text(0, 0.72, "Python", va="center", fontweight="bold")
    axes.text(0, 0.2, "GPU", va="center", fontweight="bold")
    asks = [box(axes, x, 0.72, text) for x, text in ((0.2, "model(x)"), (0.36, "loss(...)"))]
    box(axes, 0.54, 0.72, "backward()")
    blamed = box(axes, 0.86, 0.72, "a later call\nraises the error", RED)
    forward = box(axes, 0.36, 0.2, "forward kernels", GREY)
    failed = box(axes, 0.66, 0.2, "the loss kernel\nmeets a bad label", RED)
    arrow(axes, asks[0], forward, colour=BLUE)
    arrow(axes, asks[1], failed, colour=BLUE)
    arrow(axes, failed, blamed, colour=RED, dashed=True)
    return figure, "Python queues work and goes on, so a kernel's error reaches a later line."
