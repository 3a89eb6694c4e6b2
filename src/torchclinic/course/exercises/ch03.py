"""Exercises for chapter 03: masks, hooks and honest timing."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils import prune

from torchclinic.course.exercises.grading import Answer, Exercise, case, require


def _net() -> nn.Sequential:
    stem = nn.Sequential(nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4))
    return nn.Sequential(stem, nn.Flatten(), nn.Linear(16, 4)).eval()


def empty_channels(layer: nn.Conv2d | nn.Linear) -> int:
    return int((layer.weight.flatten(start_dim=1) == 0).all(dim=1).sum())


def _check_empty_channels(answer: Answer) -> None:
    rows = torch.tensor([[0.0, 0, 0], [0, 2, 0], [0, 0, 0], [0, 1, -1], [0, 0, 0]])
    for hooked in (False, True):
        for layer in (nn.Linear(3, 5), nn.Conv2d(3, 5, 2)):
            pattern = rows if isinstance(layer, nn.Linear) else rows[..., None, None]
            pattern = pattern.expand_as(layer.weight)
            layer.weight.data.copy_(pattern + hooked * (pattern == 0))
            if hooked:
                prune.custom_from_mask(layer, "weight", pattern != 0)
            with case(f"a {type(layer).__name__}{' with its hook on' if hooked else ''}"):
                found = int(answer(layer))
                likely = {
                    0: "The parameter `weight_orig` has no zeros. Read `layer.weight`.",
                    1: "That counts input channels. Output channels are the first dimension.",
                    4: "Weights of 1 and -1 sum to zero, but they are not zeros.",
                    5: "A channel counts only if all of its weights are zero.",
                }.get(found, "Count whole channels, and look at every dimension but the first.")
                require(found == 3, f"you return {found}, but 3 channels are empty. {likely}")
                require(prune.is_pruned(layer) == hooked, "only look: leave the layer as it is.")


def make_permanent(model: nn.Module) -> None:
    for layer in model.modules():
        for name, _ in list(layer.named_parameters(recurse=False)):
            tensor = name.removesuffix("_orig")
            if name != tensor and hasattr(layer, f"{tensor}_mask"):
                prune.remove(layer, tensor)


def _check_make_permanent(answer: Answer) -> None:
    cases = {
        "pruned weights": ([("0.0", "weight"), ("2", "weight")], "Walk `model.modules()`."),
        "a model with only one layer pruned": ([("2", "weight")], ""),
        "a pruned weight and bias": ([("2", "weight"), ("2", "bias")], "Look for `_orig` names."),
        "a pruned BatchNorm": ([("0.1", "weight")], "Any kind of layer can be pruned."),
        "a model that was never pruned": ([], ""),
    }
    x = torch.randn(2, 1, 3, 3)
    for description, (targets, advice) in cases.items():
        with case(description):
            model = _net()
            keys = set(model.state_dict())
            for layer, tensor in targets:
                prune.random_unstructured(model.get_submodule(layer), tensor, 0.5)
            model[2].register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
            before = model(x)
            answer(model)
            left = sorted(set(model.state_dict()) - keys)
            require(not left, f"the model still has {left}. {advice} Use `prune.remove`, in place.")
            require(not prune.is_pruned(model), "a hook is still on. Use `prune.remove`.")
            require(
                torch.equal(model(x), before),
                "the outputs changed. Keep the zeros, and hooks that are not pruning's.",
            )


def speedup(
    baseline: Callable[[], object], candidate: Callable[[], object], clock: Callable[[], float]
) -> float:
    def seconds(function: Callable[[], object]) -> float:
        start = clock()
        function()
        return clock() - start

    for _ in range(5):
        baseline()
        candidate()
    ratios = [seconds(baseline) / seconds(candidate) for _ in range(31)]
    return torch.tensor(ratios).median().item()


class _Machine:
    """A clock that only the timed functions advance. `vice` scales the time of each call."""

    def __init__(self, vice: Callable[[str, int, int], float]) -> None:
        self.now, self.vice = 100.0, vice
        self.calls: list[str] = []

    def function(self, name: str, seconds: float) -> Callable[[], None]:
        def run() -> None:
            earlier = self.calls.count(name)
            require(earlier < 1000, f"you call `{name}` more than 1,000 times.")
            self.now += seconds * self.vice(name, earlier, len(self.calls))
            self.calls.append(name)

        return run


def _pausing(phase: int) -> Callable[[str, int, int], float]:
    return lambda name, own, everyone: 300 if name == "candidate" and own % 7 == phase else 1


def _check_speedup(answer: Answer) -> None:
    machines: list[tuple[str, Callable[[str, int, int], float], str]] = [
        (
            "a perfect machine",
            lambda name, own, everyone: 1,
            "Divide the baseline's time by the candidate's, and read both from `clock()`.",
        ),
        (
            "a machine whose first three calls are slow",
            lambda name, own, everyone: 500 if everyone < 3 else 1,
            "Warm both up before you measure.",
        ),
        *(
            (
                "a machine that sometimes pauses",
                _pausing(phase),
                "One pause swamps a mean, or a single timing. Take the median of many calls.",
            )
            for phase in range(7)
        ),
        (
            "a machine that slows as it heats up",
            lambda name, own, everyone: 1 + everyone / 25,
            "Whichever runs later gets the slower machine. Let them take turns.",
        ),
    ]
    for description, vice, advice in machines:
        for truth in (2.0, 0.8):
            with case(description):
                machine = _Machine(vice)
                baseline = machine.function("baseline", 0.01 * truth)
                candidate = machine.function("candidate", 0.01)
                found = float(answer(baseline, candidate, lambda machine=machine: machine.now))
                require(
                    abs(found / truth - 1) <= 0.05,
                    f"you measure {found:.2f}x, but the truth is {truth}x. {advice}",
                )


EXERCISES = (
    Exercise(
        "Count the channels that could go",
        empty_channels,
        _check_empty_channels,
        hints=(
            "In both kinds of layer, `layer.weight[i]` holds the weights of output channel `i`.",
            "`flatten(start_dim=1)` makes one row of each channel, whatever the layer.",
            "Compare with 0, reduce each row with `.all(dim=1)`, and sum.",
        ),
        explanation="`layer.weight` is the masked tensor, with the hook or without. Try your "
        "function on the chapter's `sparse` model: a fifth of its weights are zero, and no channel "
        "is empty. Scattered zeros leave nothing to remove, which is why structural pruning ranks "
        "whole channels from the start.",
    ),
    Exercise(
        "Make pruning permanent",
        make_permanent,
        _check_make_permanent,
        hints=(
            "`prune.remove(layer, name)` raises if that tensor was not pruned. What trace does "
            "pruning leave on a layer?",
            "A pruned tensor `x` leaves a parameter `x_orig` and a buffer `x_mask`.",
            "For each module, loop over `list(layer.named_parameters(recurse=False))`, and remove "
            "the pruning of each name that ends in `_orig`, without that ending.",
        ),
        explanation="The layer itself records what was pruned, so there is no need to guess from "
        "its type. `list(...)` is needed because `prune.remove` edits the dictionary that you are "
        "walking. Asking for the mask too keeps us off spectral normalisation, which also names a "
        "parameter `weight_orig`.",
    ),
    Exercise(
        "Build an honest stopwatch",
        speedup,
        _check_speedup,
        hints=(
            "Each vice has its own remedy. Make the check pass one machine at a time.",
            "Throw the first few calls away. Then time single calls, so that you can ignore "
            "outliers.",
            "In each of 30 rounds, time the baseline and then the candidate. Return the median of "
            "the rounds' ratios.",
        ),
        explanation="Warm-up removes the one-off costs. Taking turns gives both functions nearly "
        "the same machine, so a slow spell cancels in the ratio. The median ignores a rare pause. "
        "`tc.profiling.compare` does the same, shuffles the order in each round, and waits for "
        "the GPU before it reads the clock.",
    ),
)
