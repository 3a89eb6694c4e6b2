"""A list of kernel calls, and the buffers that it needs.

Operators write each result to a new buffer. Afterwards the calls that nothing reads are dropped,
and a buffer is used again as soon as it is free, so that a step stays in the processor's cache.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
_ALIGNMENT = 64
_IN_PLACE = {torch.add, torch.sub, torch.mul, torch.sign, torch.clamp_min, torch.addcmul}


@dataclass
class Step:
    """`entrywise` promises that the result may lie where an argument of the same layout does."""

    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes: Tensor
    entrywise: bool = False

    def tensors(self) -> list[Tensor]:
        given = [*self.args, *self.kwargs.values()]
        flat = [t for each in given for t in (each if isinstance(each, list) else [each])]
        return [tensor for tensor in flat if isinstance(tensor, Tensor)]


def place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _bound(kernel: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Call:
    """torch reads the arguments of a method that works in place sooner than those with `out=`."""
    if kernel in _IN_PLACE and args[0].data_ptr() == kwargs["out"].data_ptr():
        if kernel is torch.clamp_min and args[1] == 0:
            return args[0].relu_
        del kwargs["out"]
        kernel = getattr(Tensor, f"{kernel.__name__}_")
    return partial(kernel, *args, **kwargs)


class Arena(threading.local):
    """Scratch memory. Nothing in it outlasts a step, so all the blocks in a thread share it."""

    def __init__(self) -> None:
        self.spaces: dict[torch.dtype, Tensor] = {}

    def at_least(self, entries: int, like: Tensor) -> Tensor:
        if like.dtype not in self.spaces or len(self.spaces[like.dtype]) < entries:
            self.spaces[like.dtype] = like.new_empty(entries)
        return self.spaces[like.dtype]


class Tape:
    """`like` has the members first, and the dtype and the device of their weights."""

    def __init__(self, like: Tensor, generator: torch.Generator | None = None) -> None:
        self.like, self.generator, self.steps = like, generator, list[Step]()
        self.buffers: dict[int, Tensor] = {}
        self.homes: dict[int, Tensor] = {}

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        buffer = self.like.new_empty(shape, dtype=dtype)
        self.buffers[place(buffer)] = buffer
        return buffer

    def constant(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return self.like.new_tensor(values, dtype=dtype)

    def put(self, kernel: Any, *args: Any, shape: Sequence[int], **kwargs: Any) -> Tensor:
        """The result of a kernel that takes `out=`."""
        first = args[0][0] if isinstance(args[0], list) else args[0]
        out = self.new(*shape, dtype=first.dtype)
        self.steps.append(Step(kernel, args, {**kwargs, "out": out}, out))
        return out

    def each(self, kernel: Any, *args: Any, **kwargs: Any) -> Tensor:
        """`put`, for a kernel that works entry by entry and broadcasts."""
        shapes = [arg.shape for arg in args if isinstance(arg, Tensor) and arg.ndim]
        out = self.put(kernel, *args, shape=list(map(max, zip(*shapes, strict=True))), **kwargs)
        self.steps[-1].entrywise = True
        return out

    def change(self, kernel: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A kernel that works in place on its first argument."""
        self.steps.append(Step(kernel, (target, *args), kwargs, target))
        return target

    def sum(self, x: Tensor, *dims: int) -> Tensor:
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        if dims == (x.ndim - 1,) and x.is_contiguous():  # `sum` is slow over a short last axis
            table, ones = x.flatten(0, -2), x.new_ones(x.shape[-1])
            return self.put(torch.mv, table, ones, shape=table.shape[:1]).view(shape)
        return self.put(torch.sum, x, dims, True, shape=shape)

    def dense(self, x: Tensor) -> Tensor:
        if x.is_contiguous():
            return x
        return self.change(Tensor.copy_, self.new(*x.shape, dtype=x.dtype), x)

    def is_whole(self, x: Tensor) -> bool:
        buffer = self.buffers.get(place(x))
        return buffer is not None and x.is_contiguous() and x.numel() == buffer.numel()

    def keep(self, x: Tensor, home: Tensor) -> None:
        """Have `x` end up in `home`, which is contiguous, if possible by being computed there."""
        if self.is_whole(x) and place(x) not in self.homes:
            self.homes[place(x)] = home
        else:
            self.change(Tensor.copy_, home.view(x.shape), x)

    def calls(self, arena: Arena) -> list[Call]:
        steps = self._needed()
        offsets, sizes = self._offsets(steps)
        homes = dict(self.homes)
        for key, offset in offsets.items():
            buffer = self.buffers[key]
            homes[key] = arena.at_least(sizes[buffer.dtype], buffer)[offset:]

        def moved(given: Any) -> Any:
            if isinstance(given, list):
                return list(map(moved, given))
            if not isinstance(given, Tensor) or (home := homes.get(place(given))) is None:
                return given
            start = home.storage_offset() + given.storage_offset()
            return home.as_strided(given.shape, given.stride(), start)

        return [
            _bound(
                step.kernel, moved(list(step.args)), {k: moved(v) for k, v in step.kwargs.items()}
            )
            for step in steps
        ]

    def _needed(self) -> list[Step]:
        read, needed = set(self.homes), []
        for step in reversed(self.steps):
            if place(step.writes) in read or place(step.writes) not in self.buffers:
                read.update(map(place, step.tensors()))
                needed.append(step)
        return needed[::-1]

    def _offsets(self, steps: list[Step]) -> tuple[dict[int, int], dict[torch.dtype, int]]:
        """Where each buffer starts in the arena, and the entries needed of each dtype."""
        scratch = self.buffers.keys() - self.homes.keys()
        used = [[t for t in step.tensors() if place(t) in scratch] for step in steps]
        last = {place(tensor): index for index, tensors in enumerate(used) for tensor in tensors}
        offsets: dict[int, int] = {}
        sizes: dict[torch.dtype, int] = {}
        free: dict[tuple[torch.dtype, int], list[int]] = {}
        for index, (step, tensors) in enumerate(zip(steps, used, strict=True)):
            ending = dict.fromkeys(place(t) for t in tensors if last[place(t)] == index)
            if (key := place(out := step.writes)) in scratch and key not in offsets:
                kind = out.dtype, self.buffers[key].numel()
                spent = [k for k in ending if k != key and self._lies_like(k, out, tensors)]
                if step.entrywise and spent:
                    offsets[key] = offsets[spent[0]]
                    del ending[spent[0]]
                elif free.get(kind):
                    offsets[key] = free[kind].pop()
                else:
                    offsets[key] = sizes.get(out.dtype, 0)
                    sizes[out.dtype] = offsets[key] + math.ceil(kind[1] / _ALIGNMENT) * _ALIGNMENT
            for key in ending:
                kind = self.buffers[key].dtype, self.buffers[key].numel()
                free.setdefault(kind, []).append(offsets[key])
        return offsets, sizes

    def _lies_like(self, key: int, out: Tensor, tensors: list[Tensor]) -> bool:
        views = [tensor for tensor in tensors if place(tensor) == key]
        return all(self.is_whole(t) and (t.shape, t.dtype) == (out.shape, out.dtype) for t in views)
