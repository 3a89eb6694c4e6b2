"""Try a member on the data, and choose the engine that suits what it really computes."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from torchclinic._core.random_state import preserved_random_state
from torchclinic._text import listed
from torchclinic.ensemble.general_engines import WEIGHTS, Block, LoopBlock, State, VmapBlock
from torchclinic.ensemble.graph.block import GraphBlock, Recipe
from torchclinic.ensemble.graph.losses import AnyLoss, head_for
from torchclinic.ensemble.job import Job
from torchclinic.ensemble.members import has_aliases, module_with
from torchclinic.ensemble.probing import ATTENTION, RECURRENT, Probe, check_categories, probe_member
from torchclinic.report import ClinicError

ENGINES = ("auto", "mlp", "vmap", "loop")
_ASKED = "it was asked for"
_FEWEST_FOR_VMAP, _MOST_WORK_FOR_VMAP = 4, 2**22
# A block's weights and state should stay in a CPU's cache for the whole of its epoch.
_CACHE_BYTES, _VMAP_BYTES, _CARD_BYTES = 3 * 2**19, 2**24, 2**28
# With less in a kernel, two threads would mostly wait for Python's global lock.
_ENTRIES_FOR_A_LANE = 32_000


@dataclass(frozen=True)
class Engine:
    """With `may_raise`, the reader's own code runs on a whole block, and may object to one NaN."""

    name: str
    reason: str
    block_size: int
    block: Callable[[Tensor, State], Block]
    may_raise: bool = False
    mixes_folds: bool = False
    fewest_for_a_lane: float = math.inf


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
    first = torch.tensor([healthy], device="cpu")
    state = state_of(first)
    weights = {n: t[0].requires_grad_(t.requires_grad) for n, t in state[WEIGHTS].items()}

    def failure(engine: Engine) -> str:
        return _failure(engine, job, first, state_of(first))

    with preserved_random_state():
        probe = probe_member(module_with(blueprints[healthy], weights), job)
        needs_loop, obstacles = probe.needs_loop, []
        if any(blueprint is not blueprints[0] for blueprint in blueprints):
            needs_loop = (
                "the members differ in a setting, or in a tensor that is no parameter or buffer"
            )
        if not needs_loop and wanted != "loop":
            check_categories(probe, job)
        if wanted in ("auto", "mlp"):
            if not (obstacle := needs_loop or _not_an_mlp(probe, job)):
                engine = _mlp(probe, job, sum(tensor.nbytes for tensor in weights.values()))
                if not engine.may_raise or not (obstacle := failure(engine)):
                    return engine
            obstacles.append(obstacle)
        if wanted in ("auto", "vmap"):
            n_bytes = sum(tensor.nbytes for stack in state.values() for tensor in stack.values())
            size, block = (
                _block_size(job, n_bytes, _VMAP_BYTES),
                partial(VmapBlock, blueprints[0], job),
            )
            engine = Engine("vmap", "".join(obstacles) or _ASKED, size, block, may_raise=True)
            slower = _slower_under_vmap(probe, job, len(blueprints)) if wanted == "auto" else ""
            obstacle = needs_loop or slower or _missed_by_vmap(probe, job) or failure(engine)
            if not obstacle:
                return engine
            obstacles.insert(0, obstacle)
    reason = "; ".join(dict.fromkeys(obstacles)) or _ASKED
    if wanted not in ("auto", "loop"):
        raise ClinicError(f'The engine "{wanted}" cannot be used: {reason}. Use engine="auto".')
    return loop_engine(blueprints, job, reason)


def loop_engine(blueprints: Sequence[nn.Module], job: Job, reason: str = "") -> Engine:
    return Engine("loop", reason, 1, lambda own, s: LoopBlock(blueprints[int(own)], job, own, s))


def _missed_by_vmap(probe: Probe, job: Job) -> str:
    if job.sampling.samples is not None and "embedding" in probe.traces[0].calls:
        return "vmap mishandles an embedding's padding when members have their own batches"
    return "a list or a function holds one of the weights" if has_aliases(probe.module) else ""


def _not_an_mlp(probe: Probe, job: Job) -> str:
    first = probe.traces[0]
    for each in (*probe.traces, probe.scoring):
        if each.obstacle:
            return each.obstacle
    assert first.graph is not None
    if any(each.graph != first.graph for each in probe.traces):
        return "`forward` depends on the size of the batch"
    if not first.graph.learners:
        return "the output depends on no trainable parameter"
    if probe.scoring.output.shape[1:] != first.output.shape[1:]:
        return "the shape of the output depends on the mode"
    dtypes = {node.dtype for node in first.graph.nodes}
    in_halves = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
    if torch.is_autocast_enabled(job.training.y.device.type) or in_halves:
        return "it runs in 16 bits"
    return "its weights are complex" if any(dtype.is_complex for dtype in dtypes) else ""


def _mlp(probe: Probe, job: Job, n_bytes: int) -> Engine:
    graph, scoring, output = probe.traces[0].graph, probe.scoring.graph, probe.traces[0].output
    assert graph is not None and scoring is not None
    y, held_out = job.training.y, [job.held_out.y] if job.held_out else []
    head = head_for(job.loss, output, [y, *held_out, *(y[:n] for n in job.batch_sizes)])
    block = partial(GraphBlock, recipe := Recipe(graph, scoring, head, output, job))
    reason = f"`forward` is {', '.join(graph.layers) or 'arithmetic'}; the loss is differentiated"
    if isinstance(head, AnyLoss):  # the reader's own code, which stays in their thread
        size = _block_size(job, n_bytes, 4 * _CACHE_BYTES)
        return Engine("mlp", f"{reason} by autograd", size, block, may_raise=True, mixes_folds=True)
    fewest = _ENTRIES_FOR_A_LANE / (graph.mean_width * job.batch_sizes[0]) if y.is_cpu else math.inf
    # With one-hot inputs, a step touches only some of the weights.
    size = _block_size(job, n_bytes, _CACHE_BYTES * (4 if recipe.sparse else 1))
    reason += " in closed form"
    return Engine("mlp", reason, size, block, mixes_folds=True, fewest_for_a_lane=max(1, fewest))


def _block_size(job: Job, n_bytes: int, room: int) -> int:
    return max(1, (room if job.training.y.is_cpu else _CARD_BYTES) // n_bytes)


def _slower_under_vmap(probe: Probe, job: Job, count: int) -> str:
    """A rule and not a race, so that one seed always gives one result."""
    calls = probe.traces[0].calls
    if calls & RECURRENT:
        return "vmap has no rule for recurrent layers"
    if calls & ATTENTION:
        return "vmap cannot use the fused attention kernels"
    if job.training.y.is_cpu and any(name.startswith("conv") for name in calls):
        return "vmap turns convolutions into grouped ones, which are slow on a CPU"
    if count // job.sampling.fold_count < _FEWEST_FOR_VMAP:
        return "there are too few members for vmap to pay"
    work = sum(tensor.numel() for tensor in probe.module.parameters()) * job.batch_sizes[0]
    if job.training.y.is_cpu and work > _MOST_WORK_FOR_VMAP:
        return "one member is large enough to keep the processor busy"
    return ""


def _failure(engine: Engine, job: Job, members: Tensor, state: State) -> str:
    """Why a trial step and a trial score fail, if they do."""
    try:
        with refusing_slow_vmap(), torch.no_grad():
            block = engine.block(members, state)
            device = job.training.y.device
            for size in job.batch_sizes:
                rows = torch.arange(size, device=device)
                block.train(rows if job.sampling.samples is None else rows[None], 1.0)
            if job.held_out:
                block.score(torch.arange(min(job.batch_size, len(job.held_out.y)), device=device))
    except Exception as error:
        text = str(error).removeprefix("vmap: ")
        if ".item()" in text or "data-dependent" in text:
            return "`forward` or the loss looks at a tensor's value, as `.item()` does"
        if "performance drop" in text:
            operator = text.partition("rule for ")[2].partition(". ")[0]
            return f"vmap has no rule for {listed([operator])}"
        return f"vmap fails ({listed([text.partition('. ')[0]])})"
    return ""


@contextmanager
def refusing_slow_vmap() -> Iterator[None]:
    """Where vmap has no rule for an operator it warns, and runs a slow loop of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="There is a performance drop")
        warnings.filterwarnings("error", message="An output with one or more")  # as from PReLU
        yield
