import contextlib
import statistics
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune


def remove(model, names=("weight", "bias"), walk=nn.Module.modules):
    for layer in walk(model):
        for name in names:
            with contextlib.suppress(ValueError):
                prune.remove(layer, name)


def stopwatch(baseline, candidate, clock, warmup=3, summary=min, in_turns=True, timed=20):
    times = {baseline: [], candidate: []}
    rounds = timed + warmup
    for function in (
        list(times) * rounds if in_turns else [baseline] * rounds + [candidate] * rounds
    ):
        start = clock()
        function()
        times[function].append(clock() - start)
    return summary(times[baseline][warmup:]) / summary(times[candidate][warmup:])


ANSWERS = [
    ("03.1", lambda layer: sum(not channel.any() for channel in layer.weight), None),
    ("03.1", lambda layer: sum(not c.any() for c in layer.weight.transpose(0, 1)), "input"),
    ("03.1", lambda layer: sum(channel.sum() == 0 for channel in layer.weight), "sum to zero"),
    ("03.1", lambda m: sum(not c.any() for c in max(m.parameters(), key=torch.numel)), "_orig"),
    ("03.2", remove, None),
    ("03.2", partial(remove, names=["weight"]), "bias_orig"),
    ("03.2", partial(remove, walk=nn.Module.children), "modules()"),
    ("03.3", stopwatch, None),
    ("03.3", partial(stopwatch, timed=1), "single timing"),
    ("03.3", partial(stopwatch, warmup=0, summary=statistics.median), None),
    ("03.3", partial(stopwatch, warmup=0, summary=sum), "Warm"),
    ("03.3", partial(stopwatch, summary=sum), "median"),
    ("03.3", partial(stopwatch, in_turns=False), "take turns"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
