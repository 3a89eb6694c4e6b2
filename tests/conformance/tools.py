"""Every public tool. A new one joins with one line of `TOOLS`."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import oracles
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import torchclinic as tc


@dataclasses.dataclass
class Tool:
    """`prepare(case)` gives the call to make, and `oracle(case, result)` checks what it returns.

    A tool that `works` on the case changes it when it succeeds. Any other must leave no trace.
    """

    prepare: Callable
    oracle: Callable
    works: bool = False
    draws: bool = False  # it trains, and so rightly uses the random generators
    takes_a_model: bool = True  # or it meets only the plain animal
    runs_your_code: bool = False  # it wraps a block, which is not undone when it is interrupted
    meets_a_fault: bool = False  # so its findings are no false alarm
    takes_a_table: bool = False  # so it meets only the animals from one table to logits
    needs: str = ""


def parts(case):
    return {"optimizer": case.optimizer, "scheduler": case.scheduler}


def plain_file(case):
    other = case.twin(seed=5)
    other.step()
    torch.save(other.model.state_dict(), "plain.pt")
    return "plain.pt"


def rebinding(case):
    source = case.twin()
    case.optimizer, case.scheduler = source.optimizer, source.scheduler
    return partial(tc.optim.rebind, case.model, source=source.model, **parts(case))


def stepping_in(block):
    def prepare(case):
        def run():
            with block(case) as watched:
                case.step()
                getattr(watched, "record", list)()
            return watched

        return run

    return prepare


def fitting(case):
    members = [case.model, case.twin(seed=5).model]

    def run():
        ensemble = tc.ensemble.Ensemble(members)
        ensemble.fit(case.x, case.y, loss=case.animal.loss, lr=0.1, epochs=2, shuffle=False)
        return ensemble

    return run


def estimating(name):
    def prepare(case):
        settings = {"n_members": 2, "max_epochs": 2, "patience": None, "random_state": 0}
        shape = case.inputs.shape[1:]
        module = (
            case.model if len(shape) == 1 else nn.Sequential(nn.Unflatten(1, shape), case.model)
        )
        estimator = getattr(tc.ensemble, name)(module, device=case.device, **settings)
        labels = np.arange(len(case.y)) % (count := oracles.outputs_of(case))
        y = labels if name == "EnsembleClassifier" else np.eye(count)[labels]
        return partial(estimator.fit, case.inputs.flatten(1).cpu().numpy(), y)

    return Tool(prepare, oracles.estimator, takes_a_table=True, needs="sklearn")


def timing(case):
    twin = case.twin()
    candidates = {"first": twin.step, "second": twin.step}
    return partial(tc.profiling.compare, candidates, seconds=0, warmup=1)


def trace(case, calls):
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        for _ in range(calls):
            case.loss()
    recording.export_chrome_trace(f"{calls}.json")
    return f"{calls}.json"


def failure(case):
    try:
        case.model(case.x[:, 1:])
    except RuntimeError as error:
        return error


block = partial(Tool, works=True, draws=True, runs_your_code=True)
other = partial(Tool, takes_a_model=False)

# fmt: off
TOOLS = {
    "checkup": Tool(lambda c: partial(tc.checkup, c.model, step=c.step, steps=3, **parts(c)), oracles.checkup),
    "watch": block(stepping_in(lambda c: tc.watch()), oracles.watch),
    "optim.audit": Tool(lambda c: partial(tc.optim.audit, c.model, c.optimizer, scheduler=c.scheduler), oracles.audit),
    "optim.rebind": Tool(rebinding, oracles.rebind, works=True),
    "optim.changes": block(stepping_in(lambda c: tc.optim.changes(c.model)), oracles.changes),
    "checkpoints.save": Tool(lambda c: partial(tc.checkpoints.save, c.model, "saved.pt", **parts(c)), oracles.save),
    "checkpoints.load": Tool(lambda c: partial(tc.checkpoints.load, c.model, plain_file(c)), oracles.load, works=True),
    "checkpoints.inspect": Tool(lambda c: partial(tc.checkpoints.inspect, plain_file(c)), oracles.inspect),
    "pruning.shrink": Tool(lambda c: partial(tc.pruning.shrink, c.model, c.x, 0.5), oracles.shrink, needs="torch_pruning"),
    "pruning.report": Tool(lambda c: partial(tc.pruning.report, c.model, c.x), oracles.report),
    "memory.find_leak": Tool(lambda c: partial(tc.memory.find_leak, c.step, model=c.model, steps=6, **parts(c)), oracles.find_leak),
    "memory.predict_peak": Tool(lambda c: partial(tc.memory.predict_peak, c.model, c.x, optimizer=c.optimizer, loss=c.animal.loss, target=c.y), oracles.predict_peak),
    "memory.max_batch_size": Tool(lambda c: partial(tc.memory.max_batch_size, c.step, model=c.model, budget=oracles.BUDGET, **parts(c)), oracles.max_batch_size),
    "memory.backward_in_chunks": Tool(lambda c: partial(tc.memory.backward_in_chunks, c.model, c.x, c.y, loss=c.animal.loss, chunk_size=3), oracles.backward_in_chunks, works=True, draws=True),
    "memory.track": block(stepping_in(lambda c: tc.memory.track()), oracles.watched_step),
    "memory.limit": block(stepping_in(lambda c: tc.memory.limit(2**30)), oracles.watched_step),
    "memory.monitor": block(stepping_in(lambda c: tc.memory.monitor()), oracles.watched_step),
    "memory.release": other(lambda c: tc.memory.release, oracles.release),
    "memory.gpus": other(lambda c: tc.memory.gpus, oracles.gpus),
    "ensemble.Ensemble": Tool(fitting, oracles.ensemble, draws=True),
    "ensemble.EnsembleClassifier": estimating("EnsembleClassifier"),
    "ensemble.EnsembleRegressor": estimating("EnsembleRegressor"),
    "profiling.breakdown": block(stepping_in(lambda c: tc.profiling.breakdown()), oracles.breakdown),
    "profiling.compare": Tool(timing, oracles.compare),
    "profiling.difference": other(lambda c: partial(tc.profiling.difference, trace(c, 1), trace(c, 2)), oracles.difference),
    "profiling.merge_traces": other(lambda c: partial(tc.profiling.merge_traces, {"a": trace(c, 1), "b": trace(c, 2)}, "merged.json"), oracles.merge_traces),
    "profiling.timeline": other(lambda c: partial(tc.profiling.timeline, trace(c, 1)), oracles.timeline),
    "errors.explain": other(lambda c: partial(tc.errors.explain, failure(c)), oracles.explain, meets_a_fault=True),
    "tuning.preflight": other(lambda c: partial(tc.tuning.preflight, lambda config, m=c.model: m), oracles.preflight, needs="ray"),
}
# fmt: on
# It starts processes and never meets a model, so `tests/tuning/` has it.
ELSEWHERE = {"tuning.cluster"}
