"""Try one member on the data, to refuse what would fail and to learn what it computes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchclinic._core.calling import evaluating, feed
from torchclinic._core.containers import tensors_in
from torchclinic._text import listed
from torchclinic.ensemble.behaviour import behaviour
from torchclinic.ensemble.graph.tracing import Trace, trace
from torchclinic.ensemble.job import Data, Job
from torchclinic.ensemble.loss_checks import check_targets
from torchclinic.ensemble.members import has_hooks, modes
from torchclinic.ensemble.outputs import in_chunks
from torchclinic.ensemble.rows import take
from torchclinic.report import ClinicError

# vmap does not suit these.
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Probe:
    """`needs_loop` says why one run of `forward` cannot stand for every member's."""

    traces: list[Trace]
    scoring: Trace
    needs_loop: str
    module: nn.Module


def probe_member(module: nn.Module, job: Job) -> Probe:
    def generators() -> object:
        _, keys, *position = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), position

    before, drawn = behaviour(module), generators()
    sizes, switch = job.batch_sizes, modes(module)
    calls: set[str] = set()

    def run(data: Data, rows: int, what: str, *, every_label: bool) -> Trace:
        y = data.y[:rows]
        with _blaming_the_batch(batch := take(data.x, slice(rows)), y, what):
            with _CategoryCheck(what):
                traced = trace(module, batch)
            if every_label:
                calls.update(
                    traced.calls, check_targets(job.loss.plain, traced.output, rows, data.y, what)
                )
                if data.weights is not None and rows > 1:
                    job.loss.check_weighable(traced.output, y, data.y)
            with torch.enable_grad():
                _check_value(job.loss.plain(traced.output, y.clone()))
        return traced

    traces = [run(job.training, n, "training", every_label=n == sizes[0]) for n in sizes]
    switch(False)
    data = job.held_out or job.training
    # Batches of one row would hide a broadcast in the score, which is taken on all rows at once.
    rows = min(len(data.y), max(sizes[0], 2) if job.held_out else sizes[0])
    scoring = run(data, rows, "validation", every_label=job.held_out is not None)
    job.loss.raises_on_nan = "binary_cross_entropy" in calls
    needs_loop = ""
    if has_hooks(module) or "register_hook" in calls:
        needs_loop = "the members have hooks"
    elif behaviour(switch(True)) != before:
        needs_loop = "`forward` changes the module's attributes"
    elif generators() != drawn:
        needs_loop = "`forward` draws random numbers outside torch"
    return Probe(traces, scoring, needs_loop, module)


def check_categories(probe: Probe, job: Job) -> None:
    """In stacked embeddings, a category that is out of range could be read from the next member."""
    if "embedding" in (calls := probe.traces[0].calls) and calls.isdisjoint(ATTENTION | RECURRENT):
        for what, data in (("training", job.training), ("validation", job.held_out)):
            with evaluating(probe.module), _CategoryCheck(what):
                if data is not None:
                    in_chunks(lambda x: feed(probe.module, x), data.x, len(data.y), 1024)


class _CategoryCheck(TorchFunctionMode):
    """Looks before an embedding does, since on a GPU its error would end the process."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and not args[0].is_floating_point():
            labels, count = args[0], len(args[1])
            if (bad := (labels < 0) | (labels >= count)).any():
                raise ClinicError(
                    f"The {self.what} x holds the category {int(labels[bad][0])}, but its "
                    f"embedding has {count:,} rows. Number the categories from 0 to {count - 1:,}, "
                    "with a number of its own for a missing one."
                )
        return func(*args, **(kwargs or {}))


@contextmanager
def _blaming_the_batch(x: Any, y: Tensor, what: str) -> Iterator[None]:
    try:
        yield
    except ClinicError:
        raise
    except Exception as error:
        inputs = listed([f"{list(tensor.shape)} ({tensor.dtype})" for tensor in tensors_in(x)])
        raise ClinicError(
            f"A member cannot run on a {what} batch: x of {inputs} and y of "
            f"{list(y.shape)} ({y.dtype}) give {type(error).__name__}: {listed([error])}. "
            + (
                "Choose a batch size that leaves no last batch of one row."
                if "more than 1 value" in str(error)
                else "Match the number of features, and the dtypes, to the members and the loss."
            )
        ) from error


def _check_value(value: object) -> None:
    is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
    if not is_number or not getattr(value, "requires_grad", False):
        raise ClinicError(
            "`loss` must return a tensor of one number that is real, and depends on a trainable "
            "parameter. Take its mean, and do not detach it or freeze every layer."
        )
