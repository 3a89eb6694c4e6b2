"""Try a member on the data, and choose the engine that suits what it really computes."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._losses import recognise
from torchclinic._state import preserved_random_state
from torchclinic._text import listed
from torchclinic.ensemble.blocks import WEIGHTS, Block, LoopBlock, State, VmapBlock
from torchclinic.ensemble.heads import AnyLoss, head_for
from torchclinic.ensemble.job import Job
from torchclinic.ensemble.members import behaviour, build, modes
from torchclinic.ensemble.mlp import MlpBlock, Recipe
from torchclinic.ensemble.tracing import Affine, Pointwise, Trace, trace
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
    count, first = len(blueprints), torch.tensor([healthy])
    state = state_of(first)
    weights = {n: t[0].requires_grad_(t.requires_grad) for n, t in state[WEIGHTS].items()}
    with preserved_random_state():
        probe = _probe(build(blueprints[healthy], weights), job)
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
            if not (obstacle := needs_loop or slower or works(engine)):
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
    traces = [_run(module, job, job.x[:size], job.y[:size], "training") for size in sizes]
    x, y = job.validation or (job.x, job.y)
    scoring = _run(switch(False), job, x[: sizes[0]], y[: sizes[0]], "validation")
    for labels in (job.y, y):
        _check_labels(job, scoring.output, labels)
    needs_loop = ""
    if any(
        table for layer in module.modules() for key, table in vars(layer).items() if "hooks" in key
    ):
        needs_loop = "the members have hooks"
    elif behaviour(switch(True)) != before:
        needs_loop = "`forward` changes the module's attributes"
    elif generators() != drawn:
        needs_loop = "`forward` draws random numbers outside torch"
    elif job.samples is not None and "embedding" in traces[0].calls:
        needs_loop = "vmap mishandles an embedding's padding when members have their own batches"
    return _Probe(traces, scoring, needs_loop)


def _run(module: nn.Module, job: Job, x: Tensor, y: Tensor, what: str) -> Trace:
    try:
        traced = trace(module, x.clone())
        with torch.enable_grad():
            value = job.loss(traced.output, y.clone())
    except Exception as error:
        raise ClinicError(
            f"A member cannot run on a {what} batch: x of {list(x.shape)} ({x.dtype}) and y of "
            f"{list(y.shape)} ({y.dtype}) give {type(error).__name__}: {listed([error])}. "
            + (
                "Choose a batch size that leaves no last batch of one row."
                if "more than 1 value" in str(error)
                else "Match the number of features, and the dtypes, to the members and the loss."
            )
        ) from error
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise ClinicError(
            "`loss` must return a tensor of one number that depends on a trainable parameter. "
            "Take its mean, and do not detach it or freeze every layer."
        )
    return traced


def _check_labels(job: Job, output: object, y: Tensor) -> None:
    """On a GPU a bad label would end the process, and perhaps only after many steps."""
    if not isinstance(output, Tensor) or y.is_floating_point():
        return
    found = recognise(job.loss, (len(y), *output.shape[1:]), output.dtype, y)
    if found and found.by_class:
        labels, classes = found.arguments["target"], found.arguments["input"].shape[1]
        bad = ((labels < 0) | (labels >= classes)) & (labels != found.arguments["ignore_index"])
        if bad.any():
            raise ClinicError(
                f"y holds the label {int(labels[bad][0])}, but the members have {classes} outputs. "
                f"Number the classes from 0 to {classes - 1}."
            )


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
    most = max(1, (room if job.x.is_cpu else _CARD_BYTES) // n_bytes)
    return math.ceil(count / math.ceil(count / most))


def _slower_under_vmap(probe: _Probe, job: Job, count: int, work: int) -> str:
    """A rule and not a race, so that one seed always gives one result."""
    calls = probe.traces[0].calls
    if calls & _RECURRENT:
        return "vmap has no rule for recurrent layers"
    if calls & _ATTENTION:
        return "vmap cannot use the fused attention kernels"
    if job.x.is_cpu and any(name.startswith("conv") for name in calls):
        return "vmap turns convolutions into grouped ones, which are slow on a CPU"
    if count < _FEWEST_FOR_VMAP:
        return "there are too few members for vmap to pay"
    if job.x.is_cpu and work > _MOST_WORK_FOR_VMAP:
        return "one member is large enough to keep the processor busy"
    return ""


def _failure(engine: Engine, job: Job, members: Tensor, state: State) -> str:
    """Why a trial step and a trial score fail, if they do."""
    try:
        with refusing_slow_vmap(), torch.no_grad():
            block = engine.block(members, state)
            for size in job.batch_sizes:
                block.train(torch.arange(size, device=job.x.device))
            if job.validation:
                block.score(*(part[: job.batch_size] for part in job.validation))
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
