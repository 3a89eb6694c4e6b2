"""See what an autograd graph keeps alive."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from torchclinic._core.compat.autograd import node_number, saved_values
from torchclinic._core.containers import attributes, tensors_in


def nodes_behind(tensors: Iterable[Tensor], since: int = 0) -> set[Any]:
    """The nodes that these tensors keep alive, without the leaves and any older than `since`."""
    found: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        is_new = node is not None and node not in found and node_number(node) >= since
        if is_new and node.next_functions:
            found.add(node)
            waiting += (following for following, _ in node.next_functions)
    return found


def leaves_behind(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors to whose `.grad` a backward from here would add."""
    ends = {end for node in nodes_behind(tensors) for end, _ in node.next_functions}
    return [end.variable for end in ends if hasattr(end, "variable")]


def saved_by(node: Any) -> Iterator[Tensor]:
    """What a node keeps for backward, with whatever a custom Function put on its `ctx`."""
    return tensors_in([*saved_values(node), attributes(node)])


def own_outputs(ctx: Any, since: int) -> dict[str, list[Tensor]]:
    """By attribute, the outputs that a custom Function keeps on its `ctx`. Each makes a cycle."""
    found = {}
    for name, held in attributes(ctx).items():
        outputs = [tensor for tensor in tensors_in(held) if tensor.grad_fn is ctx]
        if outputs and node_number(ctx) >= since:
            found[name] = outputs
    return found
