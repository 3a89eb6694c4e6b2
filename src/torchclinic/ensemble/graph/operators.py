"""Each operator writes its forward on the tape, and returns its result and its backward.

Every value is [members, entries, rows]. What all members share has 1 for the first, and what does
not depend on the batch has 1 for the last. A backward gives a gradient for each input, which may
still have to be summed to that input's shape. Calls whose results go unread cost nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchclinic._core.compat.kernels import log_softmax_backward, softmax_backward
from torchclinic.ensemble.graph.activations import ACTIVATIONS, Activation
from torchclinic.ensemble.graph.memory import Tape


class Part(NamedTuple):
    """The gradient of some entries, from `start` on."""

    start: int
    gradient: Tensor


Backward = Callable[[Tensor], Sequence[Tensor | Part | None]]
Result = tuple[Tensor, Backward]


def product(t: Tape, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
    """Where all members multiply one matrix, as in a first layer, it is one large product."""
    members, shape = max(map(len, (a, b, *bias))), (a.shape[1], b.shape[2])
    a, *offsets = (each.expand(members, -1, -1) for each in (a, *bias))
    if len(b) == 1 and all(each.is_contiguous() for each in (a, *offsets)):
        given = [*(each.flatten(0, 1) for each in (*offsets, a)), b[0]]
        flat = t.put(torch.addmm if bias else torch.mm, *given, shape=(len(given[0]), shape[1]))
        return flat.view(members, *shape)
    given = [*offsets, a, b.expand(members, -1, -1)]
    return t.put(torch.baddbmm if bias else torch.bmm, *given, shape=(members, *shape))


def linear(t: Tape, x: Tensor, weight: Tensor, *bias: Tensor, inputs_first: bool = False) -> Result:
    shape = (x.shape[1], -1) if inputs_first else (-1, x.shape[1])
    matrix = t.dense(weight).view(len(weight), *shape)
    matrix = matrix.mT if inputs_first else matrix

    def backward(g: Tensor) -> Sequence[Tensor]:
        g = t.dense(g)
        earlier = product(t, matrix.mT, g)  # first, as plain SGD changes the weight in the next
        own = product(t, x, g.mT) if inputs_first else product(t, g, x.mT)
        return earlier, own.view(len(own), -1, 1), *[g] * len(bias)

    return product(t, matrix, x, *bias), backward


def embedding(t: Tape, table: Tensor, labels: Tensor, count: int, padding: int | None) -> Result:
    members, columns, rows = max(len(table), len(labels)), *labels.shape[1:]
    by_entry = t.dense(table).view(len(table), count, -1).mT
    shape = members, columns, by_entry.shape[1], rows
    index = labels[:, :, None].expand(shape)
    out = t.put(torch.gather, by_entry[:, None].expand(*shape[:3], -1), 3, index, shape=shape)

    def backward(g: Tensor) -> Sequence[Tensor | None]:
        own = t.change(Tensor.zero_, t.new(members, count, shape[2]))
        for column, part in enumerate(g.unflatten(1, shape[1:3]).unbind(1)):
            t.change(Tensor.scatter_add_, own.mT, 2, index[:, column], part)
        if padding is not None:
            t.change(Tensor.zero_, own[:, padding])
        return own.view(members, -1, 1), None

    return out.flatten(1, 2), backward


def add(t: Tape, a: Tensor, b: Tensor) -> Result:
    return t.each(torch.add, a, b), lambda g: (g, g)


def sub(t: Tape, a: Tensor, b: Tensor) -> Result:
    return t.each(torch.sub, a, b), lambda g: (g, t.each(torch.neg, g))


def mul(t: Tape, a: Tensor, b: Tensor) -> Result:
    return t.each(torch.mul, a, b), lambda g: (t.each(torch.mul, g, b), t.each(torch.mul, g, a))


def div(t: Tape, a: Tensor, b: Tensor) -> Result:
    def backward(g: Tensor) -> Sequence[Tensor]:
        first = t.each(torch.div, g, b)
        return first, t.each(torch.neg, t.each(torch.mul, first, out))

    return (out := t.each(torch.div, a, b)), backward


def activate(function: Activation, t: Tape, x: Tensor, *options: Any) -> Result:
    out = t.each(function.forward, x, *options)
    saved = out if function.from_output else x
    return out, lambda g: [t.each(function.backward, g, saved, *options)]


def relu(t: Tape, x: Tensor) -> Result:
    out = t.each(torch.clamp_min, x, 0)
    return out, lambda g: [t.each(torch.mul, g, t.each(torch.sign, out))]


def softmax(forward: Any, backward: Any, t: Tape, x: Tensor) -> Result:
    out = t.put(forward, t.dense(x), 1, shape=x.shape)
    return out, lambda g: [t.put(backward, t.dense(g), out, shape=x.shape)]


def dropout(t: Tape, x: Tensor, share: float) -> Result:
    # Sixteen random bits for each entry, cut from numbers of 64, come several times as fast as
    # `bernoulli_`. The share that is kept is exact to one part in 65,536.
    shape = (len(t.like), *x.shape[1:])
    dropped = min(round(share * 2**16), 2**16 - 1)
    mask = t.change(
        _draw_mask, t.new(*shape), dropped - 2**15, 2**16 / (2**16 - dropped), t.generator
    )
    return t.each(torch.mul, x, mask), lambda g: [t.each(torch.mul, g, mask)]


def _draw_mask(mask: Tensor, least: int, scale: float, generator: torch.Generator | None) -> None:
    if not mask.is_cpu:
        mask.bernoulli_(1 / scale).mul_(scale)
        return
    bits = mask.new_empty((mask.numel() + 3) // 4, dtype=torch.long)
    bits.random_(-(2**63), None, generator=generator)
    mask.view(-1).copy_(bits.view(torch.int16)[: mask.numel()])
    mask.ge_(least).mul_(scale)


def _standardize(
    t: Tape, x: Tensor, dim: int, eps: float, centres: bool
) -> tuple[Result, Tensor, Tensor]:
    """Also gives the sum, and the sum of the squared deviations."""
    share, total = 1 / x.shape[dim], t.sum(x, dim)
    centred = t.each(torch.sub, x, total, alpha=share) if centres else x
    squares = t.sum(t.each(torch.mul, centred, centred), dim)
    scale = t.each(torch.rsqrt, t.each(torch.add, t.constant(eps), squares, alpha=share))
    out = t.each(torch.mul, centred, scale)

    def backward(g: Tensor) -> Sequence[Tensor]:
        along = t.sum(t.each(torch.mul, g, out), dim)
        g = t.each(torch.sub, g, t.sum(g, dim), alpha=share) if centres else g
        if dim == 1:
            g = t.each(torch.addcmul, g, out, along, value=-share)
        else:  # `addcmul` has no vector code for a factor that is the same along the rows
            g = t.each(torch.sub, g, t.each(torch.mul, out, along), alpha=share)
        return [t.each(torch.mul, g, scale)]

    return (out, backward), total, squares


def layer_norm(t: Tape, x: Tensor, eps: float, centres: bool) -> Result:
    return _standardize(t, x, 1, eps, centres)[0]


def batch_norm(
    t: Tape, x: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Result:
    result, total, squares = _standardize(t, x, 2, eps, True)
    for running, batch, rows in ((mean, total, x.shape[2]), (variance, squares, x.shape[2] - 1)):
        t.change(Tensor.mul_, running, t.constant(1 - momentum))
        t.change(Tensor.add_, running, batch, alpha=momentum / rows)
    return result[0], lambda g: (*result[1](g), None, None)


def cat(t: Tape, *parts: Tensor) -> Result:
    members, widths = max(map(len, parts)), [part.shape[1] for part in parts]
    expanded = [part.expand(members, -1, -1) for part in parts]
    out = t.put(torch.cat, expanded, 1, shape=(members, sum(widths), parts[0].shape[2]))
    return out, lambda g: g.split(widths, 1)


def take_slice(t: Tape, x: Tensor, start: int, width: int) -> Result:
    return x.narrow(1, start, width), lambda g: [Part(start, g)]


def pick(t: Tape, x: Tensor, entries: tuple[int, ...]) -> Result:
    index = t.constant(entries, torch.long)
    out = t.put(torch.index_select, x, 1, index, shape=(len(x), len(entries), x.shape[2]))

    def backward(g: Tensor) -> Sequence[Tensor]:
        return [t.change(Tensor.index_add_, t.change(Tensor.zero_, t.new(*x.shape)), 1, index, g)]

    return out, backward


def total(t: Tape, x: Tensor, before: int, count: int) -> Result:
    apart = x.unflatten(1, (before, count, -1))

    def backward(g: Tensor) -> Sequence[Tensor]:
        spread = g.unflatten(1, (before, 1, -1)).expand(apart.shape)
        return [t.dense(spread).flatten(1, 3)]

    return t.sum(apart, 2).flatten(1, 3), backward


def cast(t: Tape, x: Tensor, dtype: torch.dtype) -> Result:
    return t.change(Tensor.copy_, t.new(*x.shape, dtype=dtype), x), lambda g: [None]


OPERATORS: dict[str, Callable[..., Result]] = {
    **{name: partial(activate, function) for name, function in ACTIVATIONS.items()},
    **{f.__name__: f for f in (linear, embedding, add, sub, mul, div, relu, dropout)},
    **{f.__name__: f for f in (layer_norm, batch_norm, cat, pick, cast)},
    "softmax": partial(softmax, torch.softmax, softmax_backward),
    "log_softmax": partial(softmax, torch.log_softmax, log_softmax_backward),
    "matmul": partial(linear, inputs_first=True),
    "slice": take_slice,
    "sum": total,
    "detach": lambda t, x: (x, lambda g: [None]),
    "count": lambda t, x, step: (t.change(Tensor.add_, x, step), lambda g: [None]),
}
