"""Walk a graph forwards and backwards, and write a whole step on a tape."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from torchclinic.ensemble.graph.memory import Step, Tape, place
from torchclinic.ensemble.graph.nodes import Graph
from torchclinic.ensemble.graph.operators import OPERATORS, Backward, Part, Result

_ACCUMULATING = {torch.mv: Tensor.addmv_, torch.mm: Tensor.addmm_, torch.bmm: Tensor.baddbmm_}


class Walk:
    """`inputs` are [members or 1, rows, entries], and `tensors` are the members', stacked.

    `special` has other code for the nodes at some positions.
    """

    def __init__(
        self,
        tape: Tape,
        graph: Graph,
        inputs: Sequence[Tensor],
        tensors: Mapping[str, Tensor],
        special: Mapping[int, Callable[..., Result]] = {},
    ) -> None:
        self.tape, self.graph, self.values = tape, graph, list[Tensor]()
        self.backwards: dict[int, Backward] = {}
        self.learning: set[int] = set()
        for position, node in enumerate(graph.nodes):
            if node.operator == "input":
                value = inputs[node.options[0]].mT
                # A product reads a transposed matrix nearly as fast as any. Other kernels do not.
                if any(
                    reader.operator not in ("linear", "matmul")
                    for reader in graph.readers(position)
                ):
                    value = tape.dense(value)
            elif node.operator == "tensor":
                value = tensors[node.options[0]].view(len(tape.like), -1, 1)
                self.learning |= {position} if node.options[0] in graph.learners else set()
            elif node.operator == "constant":
                value = tape.constant(node.options, node.dtype).view(1, -1, 1)
            else:
                operator = special.get(position) or OPERATORS[node.operator]
                given = [self.values[each] for each in node.inputs]
                value, self.backwards[position] = operator(tape, *given, *node.options)
                if node.operator != "detach" and not self.learning.isdisjoint(node.inputs):
                    self.learning.add(position)
            self.values.append(value)
        self.output = self.values[graph.output]

    def backward(self, slope: Tensor, use: Callable[[str, Tensor], None]) -> None:
        """`use` gets each parameter's gradient, as soon as it is whole."""
        waiting: dict[int, list[Tensor | Part]] = {self.graph.output: [slope]}
        for position, node in reversed(list(enumerate(self.graph.nodes))):
            if position not in waiting:
                continue
            gradient = self._total(waiting.pop(position), self.values[position])
            if node.operator == "tensor":
                use(node.options[0], gradient)
                continue
            for each, found in zip(node.inputs, self.backwards[position](gradient), strict=True):
                if found is not None and each in self.learning:
                    if isinstance(found, Tensor):
                        found = self._summed_to(found, self.values[each].shape)
                    waiting.setdefault(each, []).append(found)

    def _summed_to(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        dims = [dim for dim, size in enumerate(shape) if size != gradient.shape[dim]]
        return self.tape.sum(gradient, *dims) if dims else gradient

    def _total(self, gradients: list[Tensor | Part], value: Tensor) -> Tensor:
        tape, wholes = self.tape, [each for each in gradients if isinstance(each, Tensor)]
        parts = sorted((g for g in gradients if isinstance(g, Part)), key=lambda part: part.start)
        ends = [part.start + part.gradient.shape[1] for part in parts]
        if [0, *ends] == [*(part.start for part in parts), value.shape[1]]:
            pieces = [part.gradient for part in parts]
            wholes.append(tape.put(torch.cat, pieces, 1, shape=value.shape))
        elif parts:
            wholes.append(tape.change(Tensor.zero_, tape.new(*value.shape)))
            for part, end in zip(parts, ends, strict=True):
                tape.change(Tensor.add_, wholes[-1][:, part.start : end], part.gradient)
        total = wholes[0]
        for whole in wholes[1:]:
            total = tape.each(torch.add, total, whole)
        return total


def add_to_weights(tape: Tape, changes: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Add each change to its weight. A product that nothing else needs adds itself, in place."""
    mentions: dict[int, list[int]] = {}
    for index, step in enumerate(tape.steps):
        for key in set(map(place, step.tensors())):
            mentions.setdefault(key, []).append(index)
    sources = [place(change) for _, change in changes]
    for weight, change in changes:
        first, *later = mentions[place(change)]
        step = tape.steps[first]
        is_alone = not later and sources.count(place(change)) == 1 and tape.is_whole(change)
        if is_alone and step.kernel in _ACCUMULATING and mentions[place(weight)][-1] < first:
            target = weight.view(step.writes.shape)
            tape.steps[first] = Step(_ACCUMULATING[step.kernel], (target, *step.args), {}, target)
        else:
            tape.change(Tensor.add_, weight.view(change.shape), change)
