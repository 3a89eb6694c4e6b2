"""A first layer that skips the columns which a batch leaves empty, as one-hot inputs mostly do.

Plain SGD does not move the weights of those columns, so the result is the same.
"""

import torch
from torch import Tensor

from torchclinic.ensemble.graph.memory import Tape
from torchclinic.ensemble.graph.nodes import Graph
from torchclinic.ensemble.graph.operators import Result

_SPARSE_BELOW = 0.35
SPARSE_FROM_WEIGHTS = 40_000

# The numbers of the columns in use, and those columns as [columns, rows].
Columns = tuple[Tensor, Tensor]


class SparseInput:
    """`position` is that of the only layer that reads `x`, and `weight` names its parameter."""

    def __init__(self, x: Tensor, position: int, weight: str) -> None:
        self.x, self.position, self.weight = x, position, weight
        self._latest: tuple[Tensor, list[Columns]] | None = None

    def batches(self, rows: Tensor) -> list[Columns]:
        """`rows` is [steps, batch]. Blocks ask for the same rows in turn, so the answer is kept."""
        if (latest := self._latest) is not None and torch.equal(latest[0], rows):
            return latest[1]
        x = self.x.index_select(0, rows.flatten()).view(*rows.shape, -1)
        used = x.abs().amax(1) > 0
        counts = used.sum(1).tolist()
        columns = used.nonzero()[:, 1].contiguous().split(counts)
        batches = list(zip(columns, x.mT[used].split(counts), strict=True))
        if len(rows) > 1:
            self._latest = rows, batches
        return batches


def sparse_input(graph: Graph, inputs: list[Tensor], batch_size: int) -> SparseInput | None:
    """Only on a CPU, since finding the columns would make a GPU wait."""
    readers = graph.readers(0)
    if len(inputs) > 1 or not inputs[0].is_cpu or [n.operator for n in readers] != ["linear"]:
        return None
    weight = graph.nodes[at := readers[0].inputs[1]]
    is_own = weight.operator == "tensor" and weight.options[0] in graph.learners
    if not is_own or len(graph.readers(at)) > 1:
        return None
    density = (inputs[0] != 0).sum(0) / len(inputs[0])
    if (1 - (1 - density) ** batch_size).mean() >= _SPARSE_BELOW:
        return None
    return SparseInput(inputs[0], graph.nodes.index(readers[0]), weight.options[0])


class SparseLayer:
    """Keeps the weight with each column's entries together, so that they can be picked out."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.by_column = weight, weight.flatten(0, 1).T.contiguous()

    def take(self, batch: Columns) -> None:
        self.batch = batch

    def write_back(self) -> None:
        self.weight.flatten(0, 1).copy_(self.by_column.T)

    def __call__(self, t: Tape, x: Tensor, _: Tensor, *bias: Tensor) -> Result:
        def backward(g: Tensor) -> list[Tensor | None]:
            t.change(self._backward, self.by_column, t.dense(g).flatten(0, 1).T)
            return [None, None, *[g] * len(bias)]

        out = t.new(*self.weight.shape[:2], x.shape[2])
        t.change(self._forward, out.flatten(0, 1))
        return t.each(torch.add, out, *bias) if bias else out, backward

    def _forward(self, out: Tensor) -> None:
        self.chosen = self.by_column.index_select(0, self.batch[0])
        torch.mm(self.chosen.T, self.batch[1], out=out)

    def _backward(self, by_column: Tensor, change: Tensor) -> None:
        chosen = vars(self).pop("chosen")  # so that an idle block holds none
        by_column.index_copy_(0, self.batch[0], chosen.addmm_(self.batch[1], change))
