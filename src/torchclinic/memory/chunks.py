"""Compute a whole batch's gradient a few rows at a time."""

import gc
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from torchclinic._calling import accepts, check_count, feed, tensors_in
from torchclinic._losses import recognise
from torchclinic._optimizers import check_types
from torchclinic._snapshot import Snapshot
from torchclinic._state import preserved_random_state
from torchclinic._text import listed
from torchclinic.memory.failures import empty_cache, fits
from torchclinic.report import ClinicError

Loss = Callable[[Any, Any], Tensor]


def backward_in_chunks(
    model: nn.Module, x: Any, y: Any, *, loss: Loss, chunk_size: int | None = None
) -> float:
    """Do the work of `loss(model(x), y).backward()` in less memory, and return the loss.

    It starts with chunks of `chunk_size` rows, or with the whole batch, and halves them whenever
    memory runs out. Gradients add to those already there. After an error they are as they were.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(10, 3), torch.randint(2, (10,))
    >>> value = backward_in_chunks(model, x, y, loss=nn.CrossEntropyLoss(), chunk_size=4)
    >>> math.isclose(value, nn.functional.cross_entropy(model(x), y).item(), rel_tol=1e-5)
    True
    """
    check_types(model)
    if not accepts(loss, 2):
        raise ClinicError(
            "`loss` must be a function of (output, y), such as nn.CrossEntropyLoss()."
        )
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    batch = _Batch(model, x, y, loss)
    size = min(chunk_size or batch.rows, batch.rows)
    snapshot = Snapshot([model, loss] if isinstance(loss, nn.Module) else model, weights=False)
    try:
        while not fits(partial(batch.backward, size, snapshot)):
            snapshot.restore()
            gc.collect()
            empty_cache()
            if size == 1:
                raise torch.OutOfMemoryError(
                    "Out of memory even with one row at a time, so chunks cannot help. "
                    "`tc.memory.predict_peak` shows which part is too large."
                )
            size = math.ceil(size / 2)
        if size < batch.rows:
            _warn_of_batch_norm(model)
        batch.pass_gradients_on()
    except BaseException:
        snapshot.restore()
        raise
    return batch.value


class _Batch:
    def __init__(self, model: nn.Module, x: Any, y: Any, loss: Loss) -> None:
        sizes = {len(tensor) for tensor in tensors_in([x, y]) if tensor.ndim}
        if len(sizes) != 1 or 0 in sizes or next(tensors_in(x), None) is None:
            raise ClinicError(
                f"The tensors in x and y have {listed(sorted(sizes)) or 'no'} rows. Each must have "
                "one row for each sample, in its first dimension, and there must be at least one."
            )
        self.model, self.loss, self.rows, self.value = model, loss, sizes.pop(), math.nan
        # An input may have a graph of its own, which backward can run through only once.
        self.attached: list[tuple[Tensor, Tensor]] = []
        self.x, self.y = tree_map_only(Tensor, self._detach, (x, y))

    def _detach(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self.attached.append((tensor, tensor.detach().requires_grad_()))
        return self.attached[-1][1]

    def pass_gradients_on(self) -> None:
        _backward([(tensor, stand_in.grad) for tensor, stand_in in self.attached])

    def backward(self, size: int, snapshot: Snapshot) -> None:
        for _, stand_in in self.attached:
            stand_in.grad = None
        chunks = [slice(start, min(start + size, self.rows)) for start in range(0, self.rows, size)]
        output = self._forward(chunks[0])
        shares = [1.0] if len(chunks) == 1 else self._shares(output, chunks)
        if shares is None:
            del output
            self._in_two_passes(chunks, snapshot)
            return
        self.value = 0.0
        for chunk, share in zip(chunks, shares, strict=True):
            if share:  # the mean of a chunk whose labels are all ignored is NaN
                output = self._forward(chunk) if chunk.start else output
                value = self._scalar(output, _rows(self.y, chunk)) * share
                value.backward()
                self.value += value.item()
            output = None

    def _forward(self, chunk: slice) -> Any:
        return feed(self.model, _rows(self.x, chunk))

    def _scalar(self, output: Any, y: Any) -> Tensor:
        value = self.loss(output, y)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ClinicError("`loss` must return a tensor of one number. Take its mean or sum.")
        return value

    def _shares(self, output: Any, chunks: list[slice]) -> list[float] | None:
        """Each chunk's weight in the whole loss, if that is a weighted sum of the chunks' own."""
        if not isinstance(output, Tensor) or output.shape[:1] != (chunks[0].stop,):
            return None
        counts = []
        for chunk in (slice(0, self.rows), *chunks):
            shape = (chunk.stop - chunk.start, *output.shape[1:])
            found = recognise(self.loss, shape, output.dtype, _rows(self.y, chunk))
            if found is None:
                return None
            counts.append(found.denominator())
        whole, *parts = counts
        if not whole or not math.isclose(whole, sum(parts), rel_tol=1e-4):
            return None
        assert found is not None
        return [1.0 if found.arguments["reduction"] == "sum" else part / whole for part in parts]

    def _in_two_passes(self, chunks: list[slice], snapshot: Snapshot) -> None:
        """Gather all outputs without a graph, ask the loss for their gradients, then run again."""
        snapshot.restore()
        with torch.no_grad():
            parts = [self._leaves(chunk) for chunk in chunks]
        torch.clear_autocast_cache()  # its copies of the weights now have no graph
        outputs = [
            torch.cat(column) if isinstance(column[0], Tensor) else column[0]
            for column in zip(*(leaves for leaves, _ in parts), strict=True)
        ]
        layout = parts[0][1]
        del parts
        for output in tensors_in(outputs):
            output.requires_grad_(output.is_floating_point())
        snapshot.restore()  # the same dropout masks again, and buffers updated once
        with preserved_random_state():
            value = self._scalar(tree_unflatten(outputs, layout), self.y)
            value.backward()
        self.value = value.item()
        for chunk in chunks:
            pairs = zip(tensors_in(self._leaves(chunk)[0]), tensors_in(outputs), strict=True)
            _backward(
                [(part, whole.grad[chunk]) for part, whole in pairs if whole.grad is not None]
            )
            del pairs

    def _leaves(self, chunk: slice) -> tuple[list[Any], Any]:
        leaves, layout = tree_flatten(self._forward(chunk))
        shapes = [tensor.shape for tensor in leaves if isinstance(tensor, Tensor)]
        if not shapes or any(shape[:1] != (chunk.stop - chunk.start,) for shape in shapes):
            raise ClinicError(
                "The model's outputs do not all have one row for each sample, so those of several "
                "chunks cannot be joined. Wrap it in a module that returns batch-first tensors."
            )
        return leaves, layout


def _rows(value: Any, chunk: slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[chunk] if tensor.ndim else tensor, value)


def _backward(pairs: list[tuple[Tensor, Tensor | None]]) -> None:
    pairs = [(tensor, grad) for tensor, grad in pairs if grad is not None and tensor.requires_grad]
    if pairs:
        torch.autograd.backward([tensor for tensor, _ in pairs], [grad for _, grad in pairs])


def _warn_of_batch_norm(model: nn.Module) -> None:
    names = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)
    ]
    if names:
        warnings.warn(
            f"Chunks are not equivalent to the whole batch here: BatchNorm ({listed(names, 3)}) "
            "takes its statistics from each chunk. Put them in eval mode, or use GroupNorm.",
            stacklevel=3,
        )
