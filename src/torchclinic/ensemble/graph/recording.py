"""Keep track of which node each tensor of a running `forward` is."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic.ensemble.graph.memory import place
from torchclinic.ensemble.graph.nodes import Graph, Node, UnsupportedError
from torchclinic.ensemble.members import tensors_of


@dataclass(frozen=True)
class Term:
    """A node, in the shape that `forward` sees it in. With `has_rows`, that is one row's shape."""

    position: int
    shape: tuple[int, ...]
    has_rows: bool
    dtype: torch.dtype
    learns: bool = False
    transposes: "Term | None" = None

    @property
    def width(self) -> int:
        return math.prod(self.shape)


def require(condition: object, otherwise: str = "") -> None:
    if not condition:
        raise UnsupportedError(otherwise)


class Recorder:
    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.rows, self.nodes = len(inputs[0]), list[Node]()
        self.names = {id(tensor): name for name, tensor in tensors_of(module).items()}
        # The tensors are held so that no other takes their `id`. None marks a stale view.
        self.known: dict[int, tuple[Tensor, Term | None]] = {}
        self.lasting: set[int] = set()
        for number, tensor in enumerate(inputs):
            self.known[id(tensor)] = tensor, self._source("input", (number,), tensor, True)

    def record(
        self, handler: Callable[..., Any], func: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        """`handler` takes this recorder and the call's arguments, and gives the result's terms."""
        self.func, self.result = func, result
        kwargs = {key: given for key, given in kwargs.items() if key != "inplace"}
        try:
            inspect.signature(handler).bind(self, *args, **kwargs)
        except TypeError:
            raise UnsupportedError from None
        found = handler(self, *args, **kwargs)
        many = isinstance(result, tuple | list)
        for tensor, term in zip(*((result, found) if many else ([result], [found])), strict=True):
            wanted = (self.rows,) * term.has_rows + term.shape
            require(tensor.shape == wanted, "across the samples of a batch")
            require(tensor.numel() and tensor.dtype == term.dtype)
            if id(tensor) in self.known and self.term(tensor).position != term.position:
                self._overwrite(tensor)
            self.known[id(tensor)] = tensor, term

    def _overwrite(self, tensor: Tensor) -> None:
        changed = place(tensor)
        require(changed not in self.lasting, "to change a parameter or a buffer")
        for key, (other, _) in self.known.items():
            if place(other) == changed:
                self.known[key] = other, None

    def term(self, given: Any) -> Term:
        require(type(given) in (Tensor, nn.Parameter) and given.layout == torch.strided)
        if id(given) not in self.known:
            # Infinity times a zero target would be NaN in the closed forms of the losses.
            require(given.requires_grad or given.isfinite().all(), "on an infinite constant")
            if (name := self.names.get(id(given))) is not None:
                source = self._source("tensor", (name,), given, False)
            else:
                require(not given.requires_grad, "on a parameter that the member does not own")
                source = self._source("constant", tuple(given.flatten().tolist()), given, False)
            self.known[id(given)] = given, source
            self.lasting.add(place(given))
        term = self.known[id(given)][1]
        if term is None:
            raise UnsupportedError("on a tensor that was changed in place through another view")
        return term

    def _source(self, kind: str, options: tuple[Any, ...], tensor: Tensor, has_rows: bool) -> Term:
        shape = tuple(tensor.shape[has_rows:])
        self.nodes.append(Node(kind, (), options, math.prod(shape), tensor.dtype))
        return Term(len(self.nodes) - 1, shape, has_rows, tensor.dtype, tensor.requires_grad)

    def number(self, value: Any, dtype: torch.dtype) -> Term:
        require(isinstance(value, int | float) and math.isfinite(value))
        self.nodes.append(Node("constant", (), (value,), 1, dtype))
        return Term(len(self.nodes) - 1, (), False, dtype)

    def add(
        self,
        operator: str,
        inputs: Sequence[Term],
        *options: Any,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Term:
        """A new node, by default with the shape and the dtype of its first input."""
        shape, dtype = inputs[0].shape if shape is None else tuple(shape), dtype or inputs[0].dtype
        require(not any(isinstance(option, Tensor) for option in options))
        positions = tuple(term.position for term in inputs)
        self.nodes.append(Node(operator, positions, options, math.prod(shape), dtype))
        learns = operator != "detach" and any(term.learns for term in inputs)
        has_rows = any(term.has_rows for term in inputs)
        return Term(len(self.nodes) - 1, shape, has_rows, dtype, learns)

    def pick(self, term: Term, entries: Tensor) -> Term:
        """`entries` has, in the shape wanted, the numbers of a row's entries."""
        chosen = entries.flatten().tolist()
        require(chosen)
        if chosen == list(range(term.width)):
            return replace(term, shape=tuple(entries.shape), transposes=None)
        if chosen == list(range(chosen[0], chosen[0] + len(chosen))):
            return self.add("slice", [term], chosen[0], len(chosen), shape=entries.shape)
        return self.add("pick", [term], tuple(chosen), shape=entries.shape)

    def graph(self, output: Any, layers: tuple[str, ...]) -> Graph:
        require((last := self.term(output)).has_rows)
        reached = {last.position}
        for position, node in reversed(list(enumerate(self.nodes))):
            if position in reached and node.operator != "detach":
                reached.update(node.inputs)
        trainable = {self.names.get(key) for key, (t, _) in self.known.items() if t.requires_grad}
        tensors = [self.nodes[at] for at in sorted(reached) if self.nodes[at].operator == "tensor"]
        learners = tuple(node.options[0] for node in tensors if node.options[0] in trainable)
        return Graph(tuple(self.nodes), last.position, learners, layers)
