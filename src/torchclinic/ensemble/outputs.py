"""Run members on a batch and put their outputs together, whatever containers those come in."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from torchclinic._core.calling import feed
from torchclinic._core.containers import (
    join_tensors,
    map_tensors,
    parts,
    tensors_in,
    walk,
    with_tensors,
)
from torchclinic.ensemble.rows import take
from torchclinic.report import ClinicError


class _Fed(nn.Module):
    """`functional_call` takes arguments, and it is `feed` that knows what a batch's are."""

    def __init__(self, member: nn.Module) -> None:
        super().__init__()
        self.member = member

    def forward(self, x: Any) -> Any:
        return feed(self.member, x)


def feed_with(module: nn.Module, weights: dict[str, Tensor], x: Any) -> Any:
    """The module's output if it had these tensors. One that `forward` replaces is replaced here."""
    if isinstance(x, Tensor) and not isinstance(module, nn.DataParallel):  # it takes none bare
        return functional_call(module, weights, (x,))
    inner = {f"member.{name}": tensor for name, tensor in weights.items()}
    output = functional_call(_Fed(module), inner, (x,))
    weights.update(zip(list(weights), inner.values(), strict=True))
    return output


def call_with(module: nn.Module, weights: Mapping[str, Tensor], x: Any) -> Any:
    """`feed_with`, for use under vmap."""
    afterwards = dict(weights)
    output = feed_with(module, afterwards, x)
    if any(afterwards[name] is not tensor for name, tensor in weights.items()):
        raise RuntimeError("`forward` replaces a buffer")  # which vmap would silently drop
    return output


def vmapped_outputs(module: nn.Module, weights: Mapping[str, Tensor], x: Any) -> Any:
    """The outputs for stacked weights, with the members first. `forward` gets a copy of `x`."""
    forms = []

    # vmap returns only the containers that are registered with it, so it is given none.
    def tensors(own: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        forms.append(call_with(module, own, map_tensors(torch.clone, x)))
        return tuple(tensors_in(forms[0]))

    found = vmap(tensors, randomness="different")(dict(weights))
    return with_tensors(forms[0], found)


def stacked_outputs(outputs: Sequence[Any]) -> Any:
    """One output of each member, as one with the members first."""
    if not all(isinstance(output, Tensor) for output in outputs):
        first = _numbers(outputs[0])
        if any(_numbers(output) != first for output in outputs):
            raise ClinicError(
                "The members return plain numbers that differ, and only tensors can be stacked. "
                "Return tensors, or call each `ensemble.member(i)`."
            )
    return join_tensors(torch.stack, outputs)


def in_chunks(run: Callable[[Any], Any], x: Any, rows: int, size: int, dim: int = 0) -> Any:
    """`run` on a copy of `x`, about `size` rows at a time if its tensors have them along `dim`."""
    # Of nearly equal length. A last chunk of a single row would not survive a `squeeze()`.
    count = max(1, math.ceil(rows / size))
    first, *others = (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))
    output = run(take(x, first))
    if not others:
        return output
    if _numbers(output) or any(t.shape[dim : dim + 1] != (first.stop,) for t in tensors_in(output)):
        # A side loss or a recurrent layer's state cannot be put together again.
        return run(take(x, slice(None)))
    outputs = [output, *(run(take(x, chunk)) for chunk in others)]
    return join_tensors(partial(torch.cat, dim=dim), outputs)


def _numbers(output: Any) -> list[str]:
    held = [part for container in walk([output]) for _, part in parts(container)]
    return [repr(part) for part in held if type(part) in (int, float, complex)]
