"""What `forward` computes, as plain data that can be compared."""

from dataclasses import dataclass, field
from typing import Any

import torch


class UnsupportedError(Exception):
    """A call that the engine has no operator for. Its text, if any, says why."""


@dataclass(frozen=True)
class Node:
    """One value. `inputs` are the positions of earlier nodes, and `width` counts a row's entries.

    An "input" is a tensor of the batch, a "tensor" is a member's parameter or buffer, and a
    "constant" is the same for all. Any other `operator` is an entry of `operators.OPERATORS`.
    """

    operator: str
    inputs: tuple[int, ...]
    options: tuple[Any, ...]
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Graph:
    """`learners` names the parameters that get a gradient. `layers` is for people to read."""

    nodes: tuple[Node, ...]
    output: int
    learners: tuple[str, ...]
    layers: tuple[str, ...] = field(default=(), compare=False)

    @property
    def mean_width(self) -> float:
        widths = [node.width for node in self.nodes if node.inputs]
        return sum(widths) / len(widths)

    def readers(self, position: int) -> list[Node]:
        return [node for node in self.nodes for each in node.inputs if each == position]

    def then(self, operator: str) -> "Graph":
        """With one more operator, which keeps the shape, at its end."""
        last = self.nodes[self.output]
        node = Node(operator, (self.output,), (), last.width, last.dtype)
        return Graph((*self.nodes, node), len(self.nodes), self.learners, self.layers)
