"""The tools that run a step restore what it changes, however the step reaches it."""

import copy
import functools

import pytest
import torch
import traces
from case import Case
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from zoo import ZOO

import torchclinic as tc


class HandMadeAverage:
    def __init__(self, model):
        self.shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
        self.updates = 0

    def update(self, model):
        self.updates += 1
        for name, parameter in model.named_parameters():
            self.shadow[name] = self.shadow[name].lerp(parameter.detach(), 1 / (1 + self.updates))


class Trainer:
    def __init__(self, device):
        self.case = case = Case(ZOO["dropout"], device)
        self.average = AveragedModel(case.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        self.by_hand, self.teacher = HandMadeAverage(case.model), copy.deepcopy(case.model)
        # Scaling needs float64, and kernels that the stand-in does not declare.
        self.scaler = torch.amp.GradScaler(
            device.type, growth_interval=2, enabled=device.type in ("cpu", "cuda")
        )
        self.steps, self.losses = 0, []

    def step(self, samples=None):
        case = self.case
        case.optimizer.zero_grad()
        self.scaler.scale(loss := case.loss()).backward()
        self.scaler.step(case.optimizer)
        self.scaler.update()
        case.scheduler.step()
        self.average.update_parameters(case.model)
        self.by_hand.update(case.model)
        for old, new in zip(self.teacher.parameters(), case.model.parameters(), strict=True):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)
        self.steps += 1
        self.losses.append(loss.item())

    __call__ = step

    def state(self):
        others = self.average.state_dict(), self.teacher.state_dict(), vars(self.by_hand)
        own = [*others, self.scaler.state_dict(), self.steps, self.losses]
        return {**traces.of_case(self.case), **dict(enumerate(traces.values(own)))}


def through_globals(trainer):
    """As in a notebook: the step calls a function, which uses a global."""
    cell = "def train(): trainer.step()\ndef step(samples=None): train()"
    exec(cell, namespace := {"trainer": trainer, "__name__": "__main__"})
    return namespace["step"]


HIDINGS = {
    "method": lambda trainer: trainer.step,
    "lambda": lambda trainer: lambda samples=None: trainer.step(),
    "partial": lambda trainer: functools.partial(Trainer.step, trainer),
    "object": lambda trainer: trainer,
    "decorated": lambda trainer: torch.enable_grad()(trainer.step),
    "globals": through_globals,
}
RUNNERS = {
    "checkup": lambda step, case: tc.checkup(case.model, case.optimizer, step, steps=2),
    "find_leak": lambda step, case: tc.memory.find_leak(step, steps=6),
    "max_batch_size": lambda step, case: tc.memory.max_batch_size(step, cap=4),
}


@pytest.mark.filterwarnings("ignore:.*allocates no more")
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    "hiding", [pytest.param(h, marks=() if h == "lambda" else pytest.mark.slow) for h in HIDINGS]
)
def test_nothing_advances(runner, hiding, device):
    trainer, untouched = Trainer(device), Trainer(device)
    before = trainer.state()
    result = RUNNERS[runner](HIDINGS[hiding](trainer), trainer.case)
    assert not traces.differences(before, trainer.state())
    assert not [f for f in getattr(result, "findings", ()) if f.severity != "info"]
    for each in (trainer, untouched):
        torch.manual_seed(1)
        each.step(), each.step()
    assert not traces.differences(untouched.state(), trainer.state())


@pytest.mark.parametrize("runner", ["checkup", "find_leak"])
def test_the_report_names_what_stays_changed(runner, device):
    case, history, batches = Case(ZOO["plain"], device), [], iter(range(99))
    report = RUNNERS[runner](lambda: (case.step(), history.append(next(batches)))[0], case)
    for text in (str(report), report._repr_html_(), str(report.to_dict())):
        assert "history" in text and "batches" in text
