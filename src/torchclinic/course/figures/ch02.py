"""Figures for chapter 02: keys as paths through a tree of modules."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from torch import nn

from torchclinic._core.figures import BLUE, GREY, RED, picture
from torchclinic.course.figures.diagram import arrow, box, canvas


@picture
def module_trees(models: Mapping[str, nn.Module]) -> tuple[Figure, str]:
    """For each model, the branch of its tree that leads to its first parameter."""
    figure, axes = canvas(3.0, "A key spells out the way from the outermost module to a tensor")
    keys = [next(iter(model.state_dict())) for model in models.values()]
    longest = max(key.count(".") for key in keys) + 1
    for row, ((label, model), key) in enumerate(zip(models.items(), keys, strict=True)):
        y, steps = 1 - (row + 0.4) / len(models), key.split(".")
        kinds = [type(model.get_submodule(".".join(steps[:i]))).__name__ for i in range(len(steps))]
        boxes = [
            box(
                axes,
                0.95 - 0.88 * (len(steps) - depth) / longest,
                y,
                kind,
                RED if kind == "DataParallel" else GREY if kind == "tensor" else BLUE,
            )
            for depth, kind in enumerate([*kinds, "tensor"])
        ]
        for step, start, end in zip(steps, boxes, boxes[1:], strict=False):
            arrow(axes, start, end, step)
        axes.text(1, y - 0.17, f'{label}:  "{key}"', ha="right", family="monospace")
    return figure, f"Paths through the module tree, which give the keys {' and '.join(keys)}."
