"""Try a member on the data, and choose the engine that suits what it really computes."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._core.containers import tensors_in
from torchclinic._core.random_state import preserved_random_state
from torchclinic._text import listed
from torchclinic.ensemble.behaviour import behaviour
from torchclinic.ensemble.fit_arguments import Job
from torchclinic.ensemble.general_engines import WEIGHTS, Block, LoopBlock, State, VmapBlock
from torchclinic.ensemble.loss_checks import check_targets
from torchclinic.ensemble.members import has_aliases, has_hooks, modes, module_with
from torchclinic.ensemble.mlp_engine import MlpBlock, Recipe
from torchclinic.ensemble.mlp_losses import AnyLoss, head_for
from torchclinic.ensemble.mlp_tracing import Affine, Pointwise, Trace, trace
from torchclinic.ensemble.rows import take
from torchclinic.report import ClinicError

ENGINES = ("auto", "mlp", "vmap", "loop")
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}
_FEWEST_FOR_VMAP, _MOST_WORK_FOR_VMAP = 4, 2**22
# A block's weights and state should stay in a CPU's cache for the whole of its epoch.
_CACHE_BYTES, _VMAP_BYTES, _CARD_BYTES = 2**22, 2**24, 2**28


@dataclass(frozen=True)
class Engine:
    name: str
    reason: str
    block_size: int
    block: Callable[[Tensor, State], Block]


@dataclass(frozen=True)
class _Probe:
    """`needs_loop` says why one run of `forward` cannot stand for every member's."""

    traces: list[Trace]
    scoring: Trace
    needs_loop: str
    module: nn.Module


def choose(
    wanted: str,
    blueprints: Sequence[nn.Module],
    job: Job,
    state_of: Callable[[Tensor], State],
    healthy: int,
) -> Engine:
    """The member numbered `healthy` is the one that is tried."""
    if wanted not in ENGINES:
        raise ClinicError(f"engine is {wanted!r}. Give one of {listed(ENGINES)}.")
    count, first = len(blueprints), torch.tensor([healthy], device="cpu")
    state = state_of(first)
    weights = {n: t[0].requires_grad_(t.requires_grad) for n, t in state[WEIGHTS].items()}
    with preserved_random_state():
        probe = _probe(module_with(blueprints[healthy], weights), job)
        needs_loop = probe.needs_loop
        if any(blueprint is not blueprints[0] for blueprint in blueprints):
            needs_loop = "the members differ in more than their weights"
        n_bytes = sum(tensor.nbytes for stack in state.values() for tensor in stack.values())

        def works(engine: Engine) -> str:
            return _failure(engine, job, first, state_of(first))

        obstacle = "it was asked for"
        if wanted in ("auto", "mlp"):
            obstacle = needs_loop or _not_an_mlp(probe, job)
            if not obstacle:
                engine = _mlp(probe, job, _block_size(job, count, n_bytes, _CACHE_BYTES))
                is_closed_form = "closed form" in engine.reason
                if is_closed_form or not (obstacle := works(engine)):
                    return engine
        if wanted in ("auto", "vmap"):
            size = _block_size(job, count, n_bytes, _VMAP_BYTES)
            engine = Engine("vmap", obstacle, size, partial(VmapBlock, blueprints[0], job))
            work = sum(tensor.numel() for tensor in weights.values()) * job.batch_sizes[0]
            slower = _slower_under_vmap(probe, job, count, work) if wanted == "auto" else ""
            if not (obstacle := needs_loop or slower or _missed_by_vmap(probe) or works(engine)):
                return engine
    if wanted not in ("auto", "loop"):
        raise ClinicError(f'The engine "{wanted}" cannot be used: {obstacle}. Use engine="auto".')
    return Engine("loop", obstacle, 1, lambda own, s: LoopBlock(blueprints[int(own)], job, own, s))


def _probe(module: nn.Module, job: Job) -> _Probe:
    def generators() -> object:
        _, keys, *position = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), position

    before, drawn = behaviour(module), generators()
    sizes, switch = job.batch_sizes, modes(module)
    calls: set[str] = set()

    def run(x: Any, y: Tensor, rows: int, what: str, *, every_label: bool) -> Trace:
        with _blaming_the_batch(batch := take(x, slice(rows)), y[:rows], what):
            traced = trace(module, batch)
            if every_label:
                calls.update(traced.calls, check_targets(job.loss, traced.output, rows, y, what))
            with torch.enable_grad():
                _check_value(job.loss(traced.output, y[:rows].clone()))
        return traced

    traces = [run(job.x, job.y, n, "training", every_label=n == sizes[0]) for n in sizes]
    switch(False)
    x, y = job.validation or (job.x, job.y)
    # Batches of one row would hide a broadcast in the score, which is taken on all rows at once.
    rows = min(len(y), max(sizes[0], 2) if job.validation else sizes[0])
    scoring = run(x, y, rows, "validation", every_label=job.validation is not None)
    needs_loop = ""
    if has_hooks(module) or "register_hook" in calls:
        needs_loop = "the members have hooks"
    elif behaviour(switch(True)) != before:
        needs_loop = "`forward` changes the module's attributes"
    elif generators() != drawn:
        needs_loop = "`forward` draws random numbers outside torch"
    elif job.samples is not None and "embedding" in traces[0].calls:
        needs_loop = "vmap mishandles an embedding's padding when members have their own batches"
    return _Probe(traces, scoring, needs_loop, module)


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


def _missed_by_vmap(probe: _Probe) -> str:
    return "a list or a function holds one of the weights" if has_aliases(probe.module) else ""


def _not_an_mlp(probe: _Probe, job: Job) -> str:
    layers = probe.traces[0].layers
    for each in (*probe.traces, probe.scoring):
        if each.obstacle:
            return each.obstacle
    scored = tuple(x for x in layers if not (isinstance(x, Pointwise) and x.name == "dropout"))
    if any(each.layers != layers for each in probe.traces) or probe.scoring.layers != scored:
        return "`forward` depends on the mode or on the size of the batch"
    if torch.is_autocast_enabled(job.x.device.type) or job.x.dtype.itemsize < 4:
        return "it runs in 16 bits"
    if job.x.is_complex():
        return "its weights are complex"
    return ""


def _mlp(probe: _Probe, job: Job, block_size: int) -> Engine:
    traced = probe.traces[0]
    held_out = job.validation[1:] if job.validation else ()
    head = head_for(
        job.loss, traced.output, [job.y, *held_out, *(job.y[:n] for n in job.batch_sizes)]
    )
    names = ["linear" if isinstance(layer, Affine) else layer.name for layer in traced.layers]
    how = "by autograd" if isinstance(head, AnyLoss) else "in closed form"
    reason = f"`forward` is {', '.join(names)}; the loss is differentiated {how}"
    return Engine("mlp", reason, block_size, partial(MlpBlock, Recipe(traced.layers, head, job)))


def _block_size(job: Job, count: int, n_bytes: int, room: int) -> int:
    most = max(1, (room if job.y.is_cpu else _CARD_BYTES) // n_bytes)
    return math.ceil(count / math.ceil(count / most))


def _slower_under_vmap(probe: _Probe, job: Job, count: int, work: int) -> str:
    """A rule and not a race, so that one seed always gives one result."""
    calls = probe.traces[0].calls
    if calls & _RECURRENT:
        return "vmap has no rule for recurrent layers"
    if calls & _ATTENTION:
        return "vmap cannot use the fused attention kernels"
    if job.y.is_cpu and any(name.startswith("conv") for name in calls):
        return "vmap turns convolutions into grouped ones, which are slow on a CPU"
    if count < _FEWEST_FOR_VMAP:
        return "there are too few members for vmap to pay"
    if job.y.is_cpu and work > _MOST_WORK_FOR_VMAP:
        return "one member is large enough to keep the processor busy"
    return ""


def _failure(engine: Engine, job: Job, members: Tensor, state: State) -> str:
    """Why a trial step and a trial score fail, if they do."""
    try:
        with refusing_slow_vmap(), torch.no_grad():
            block = engine.block(members, state)
            for size in job.batch_sizes:
                block.train(torch.arange(size, device=job.y.device))
            if job.validation:
                block.score(*(take(part, slice(job.batch_size)) for part in job.validation))
    except Exception as error:
        text = str(error).removeprefix("vmap: ")
        if ".item()" in text or "data-dependent" in text:
            return "`forward` or the loss looks at a tensor's value, as `.item()` does"
        return f"vmap fails ({listed([text.partition('. ')[0]])})"
    return ""


@contextmanager
def refusing_slow_vmap() -> Iterator[None]:
    """Where vmap has no rule for an operator it warns, and runs a slow loop of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="There is a performance drop")
        yield
