"""Faults in the model itself that keep an optimizer from training it."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace

from torch import Tensor, nn

from torchclinic._core.containers import walk
from torchclinic._core.tensors import has_values, memory_of, same_values
from torchclinic._text import listed
from torchclinic.report import Finding

_MODULES_OWN = frozenset(vars(nn.Module()))
# `Parameter(...).to(device).view(...)` is a short chain. A stored activation is a long one.
_LONGEST_CHAIN = 8


def unregistered(
    modules: Mapping[str, nn.Module], registered: set[int], optimized: set[int]
) -> Iterator[Finding]:
    """Trainable tensors that hang on a module, but that `parameters()` does not list."""
    for path, module in modules.items():
        for attribute, value in {
            **vars(module),
            **dict(module.named_buffers(recurse=False)),
        }.items():
            if attribute in _MODULES_OWN:
                continue
            name = f"{path}.{attribute}".lstrip(".")
            hidden = {id(p) for p in _trainable_in(value, module) if id(p) not in registered}
            if not hidden:
                continue
            effect = "is missing from `state_dict()`, and `.to()` does not move it"
            if not hidden <= optimized:
                effect = f"is never trained, {effect}"
            if isinstance(value, Tensor):
                code = "not-a-parameter"
                message = f"`{name}` is a plain tensor, not a Parameter, so it {effect}."
                fix = "Make `nn.Parameter(...)` the last call: `.to()` on one returns a tensor."
            else:
                code = "unregistered-layers"
                message = f"`{name}` is a plain {type(value).__name__}, so what it holds {effect}."
                fix = "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList in its place."
            yield Finding(
                code, "warning" if hidden <= optimized else "error", message, fix, (name,)
            )


def _trainable_in(attribute: object, owner: nn.Module) -> Iterator[Tensor]:
    for value in walk(attribute, _is_plain_container):
        if isinstance(value, nn.Module):
            if owner not in value.modules():  # or it is only a way back up to a parent
                yield from (p for p in value.parameters() if p.requires_grad)
        elif isinstance(value, Tensor) and value.requires_grad:
            if value.grad_fn is not None:
                yield from _lone_source(value)
            elif isinstance(value, nn.Parameter) or value is attribute:
                yield value


def _is_plain_container(value: object) -> bool:
    """Any other object, such as Lightning's trainer, may rightly hold other models."""
    return isinstance(value, Collection | SimpleNamespace) or dataclasses.is_dataclass(value)


def _lone_source(tensor: Tensor) -> Iterator[Tensor]:
    """The Parameter that `tensor` was converted from, if nothing else went into it."""
    node = tensor.grad_fn
    for _ in range(_LONGEST_CHAIN):
        earlier = [n for n, _ in node.next_functions if n is not None] if node else []
        if len(earlier) != 1:
            return
        (node,) = earlier
        if isinstance(source := getattr(node, "variable", None), nn.Parameter):
            yield source
            return


def lost_ties(
    named: Mapping[str, Tensor], left_out: Sequence[str] = (), stale: Sequence[Tensor] = ()
) -> Iterator[Finding]:
    """Separate parameters that were once one.

    They may still share memory. Or they are equal, and the optimizer is stuck with fewer tensors
    of their shape than the model has now.
    """
    by_memory: dict[Hashable, list[str]] = defaultdict(list)
    for name, parameter in named.items():
        if parameter.requires_grad:
            by_memory[memory_of(parameter)].append(name)
    ties = [names for names in by_memory.values() if len(names) > 1]

    by_shape = defaultdict(list)
    for name in left_out:
        if has_values(named[name]) and not any(name in tie for tie in ties):
            by_shape[named[name].shape].append(name)
    for shape, names in by_shape.items():
        if 0 < sum(has_values(old) and old.shape == shape for old in stale) < len(names):
            ties += _equal_sets({name: named[name].detach() for name in names})
    yield from map(lost_tie, ties)


def lost_tie(names: Sequence[str]) -> Finding:
    return Finding(
        "lost-tie",
        "error",
        f"{listed(names)} were one tied parameter and are now separate ones, as happens after "
        "`load_state_dict(..., assign=True)`. Each would be updated from part of the gradient.",
        "Tie them again, as in `head.weight = embedding.weight`, then rebind the optimizer.",
        tuple(names),
    )


def _equal_sets(tensors: dict[str, Tensor]) -> Iterator[list[str]]:
    while tensors:
        first = next(iter(tensors.values()))
        names = [name for name, tensor in tensors.items() if same_values(tensor, first)]
        tensors = {name: tensor for name, tensor in tensors.items() if name not in names}
        # Fresh biases are equal without being tied, and so are the same layers of cloned blocks.
        if (
            len({tuple(name.split(".")[-2:]) for name in names}) > 1
            and (first != first.flatten()[:1]).any()
        ):
            yield names
