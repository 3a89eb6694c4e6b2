"""Every member's output outside `fit`: by vmap where that is right, and else one at a time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic._core.calling import feed
from torchclinic._core.containers import map_tensors
from torchclinic._core.copying import copy_module
from torchclinic.ensemble.engine_choice import refusing_slow_vmap
from torchclinic.ensemble.gradient_hooks import has_gradient_hooks, with_gradient_hooks
from torchclinic.ensemble.members import (
    Stack,
    has_aliases,
    has_hooks,
    modes,
    module_with,
    tensors_of,
)
from torchclinic.ensemble.outputs import feed_with, stacked_outputs, vmapped_outputs


def member_outputs(
    blueprints: Sequence[nn.Module],
    weights: Stack,
    buffers: list[str],
    x: Any,
    *,
    training: bool,
    try_vmap: bool,
) -> tuple[Any, Stack, bool]:
    """The outputs, the buffers as `forward` left copies of them, and whether vmap served."""
    # Copies, since `forward` may leave things on the module that it runs in.
    kinds = {id(blueprint): blueprint for blueprint in blueprints}
    scratch = {key: modes(module_with(kind))(training) for key, kind in kinds.items()}
    aliased = {key for key, m in scratch.items() if has_aliases(m) or has_gradient_hooks(m)}
    first = scratch[id(blueprints[0])]
    if try_vmap and not aliased and not has_hooks(first):  # vmap passes over backward hooks
        copies = {name: weights[name].clone() for name in buffers}
        # If the fault is the input's, the loop reports it more clearly.
        with suppress(Exception), refusing_slow_vmap():
            return vmapped_outputs(first, {**weights, **copies}, x), copies, True

    each = [
        {name: t[index].clone() if name in buffers else t[index] for name, t in weights.items()}
        for index in range(len(blueprints))
    ]
    outputs = stacked_outputs(
        [
            _output(scratch[id(blueprint)], own, x, id(blueprint) in aliased)
            for blueprint, own in zip(blueprints, each, strict=True)
        ]
    )
    return outputs, {name: torch.stack([own[name] for own in each]) for name in buffers}, False


def _output(module: nn.Module, weights: Stack, x: Any, is_aliased: bool) -> Any:
    """A buffer that `forward` replaces is replaced in `weights`."""
    x = map_tensors(torch.clone, x)
    if not is_aliased:
        return feed_with(module, weights, x)
    twin = copy_module(module, {id(t): weights[n] for n, t in tensors_of(module).items()})
    output = feed(with_gradient_hooks(twin) if torch.is_grad_enabled() else twin, x)
    weights.update(tensors_of(twin))
    return output


def linked(link: Callable[[Any], Any], outputs: Any, count: int) -> Any:
    """`link` of each of `count` members' outputs. It is written for one, with the rows first."""
    if isinstance(outputs, Tensor) and outputs.ndim > 1:
        rows = outputs.shape[:2]
        return map_tensors(lambda t: t.unflatten(0, rows), link(outputs.flatten(0, 1)))
    return stacked_outputs([link(map_tensors(itemgetter(i), outputs)) for i in range(count)])
