"""Exercises for chapter 08: fair curves, resources that fit, and a trial that can be killed."""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from torchclinic.course.exercises.grading import Answer, Exercise, case, require


def best_within(reports: list[tuple[float, float]], budget: int) -> float:
    in_order = sorted(reports, key=lambda report: report[0])
    return max(score for _, score in in_order[:budget] if not math.isnan(score))


def _check_best_within(answer: Answer) -> None:
    cases = [
        ([(1, 0.5), (2, 0.7), (3, 0.6)], 3, "Take the best so far, not the latest."),
        ([(1, 0.5), (2, 0.6), (3, 0.9)], 2, "Reports past the budget do not count."),
        ([(1, 0.5), (4, 0.9), (2, 0.6), (3, 0.4)], 3, "Sort by time: they come trial by trial."),
        ([(1, math.nan), (2, 0.3), (3, 0.8)], 2, "A diverged epoch is spent, but never wins."),
    ]
    for reports, budget, advice in cases:
        with case(f"{reports} and a budget of {budget}"):
            found, wanted = answer(list(reports), budget), best_within(list(reports), budget)
            require(found == wanted, f"you return {found}, not {wanted}. {advice}")


def trials_at_once(nodes: list[dict[str, float]], needs: dict[str, float]) -> int:
    return sum(
        min(int(node.get(name, 0) / amount + 1e-9) for name, amount in needs.items() if amount)
        for node in nodes
    )


def _check_trials_at_once(answer: Answer) -> None:
    cases: list[tuple[list[dict[str, float]], dict[str, float], str]] = [
        ([{"cpu": 8, "gpu": 1}], {"cpu": 1, "gpu": 0.25}, "The scarcest resource decides."),
        ([{"cpu": 3}, {"cpu": 3}], {"cpu": 2}, "A trial cannot span two nodes."),
        ([{"cpu": 4}, {"cpu": 4, "gpu": 1}], {"cpu": 1, "gpu": 1}, "One node has no GPU."),
        ([{"cpu": 4}], {"cpu": 1, "gpu": 0}, "A need of 0 is no limit."),
        ([{"cpu": 16, "gpu": 1}], {"cpu": 1, "gpu": 0.1}, "Beware: `1 // 0.1` is 9."),
    ]
    for nodes, needs, advice in cases:
        with case(f"the nodes {nodes} and the needs {needs}"):
            found, wanted = answer(nodes, needs), trials_at_once(nodes, needs)
            require(found == wanted, f"you return {found}, not {wanted}. {advice}")


def train_resumably(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    train_epoch: Callable[[], None],
    epochs: int,
    path: Path,
) -> None:
    done = 0
    if path.exists():
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
        done = state["epoch"]
    for epoch in range(done + 1, epochs + 1):
        train_epoch()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save({**state, "random": torch.get_rng_state()}, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)


class _Killed(BaseException):
    pass


def _life(
    answer: Answer, path: Path, momentum: float, noise: float, lasts: int
) -> tuple[int, float]:
    """Start afresh, as a new process would, and die in the epoch after `lasts`."""
    torch.default_generator.manual_seed(0)
    model = nn.Linear(1, 1, bias=False)
    calls: list[int] = []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)

    def train_epoch() -> None:
        if len(calls) == lasts:
            raise _Killed
        calls.append(1)
        optimizer.zero_grad()
        (model(1 + noise * torch.randn(1)) - 3).square().backward()
        optimizer.step()

    with suppress(_Killed):
        answer(model, optimizer, train_epoch, 5, path)
    return len(calls), model.weight.item()


def _check_train_resumably(answer: Answer) -> None:
    cases = [
        ("plain SGD", 0.0, 0.0, "Load the model's weights."),
        ("momentum", 0.9, 0.0, "Save and load the optimizer's state too."),
        ("random batches", 0.9, 0.3, "Save `torch.get_rng_state()`, and restore it."),
    ]
    for description, momentum, noise, advice in cases:
        with (
            case(f"{description}, and a kill after 2 of 5 epochs"),
            tempfile.TemporaryDirectory() as name,
        ):
            count, wanted = _life(answer, Path(name, "unbroken.pt"), momentum, noise, 9)
            require(count == 5, f"with no file yet, you train {count} epochs.")
            _life(answer, Path(name, "state.pt"), momentum, noise, 2)
            count, found = _life(answer, Path(name, "state.pt"), momentum, noise, 9)
            require(count == 3, f"you then train {count} more, not 3. Save after every epoch.")
            require(found == wanted, f"the result differs from an unbroken run. {advice}")


EXERCISES = (
    Exercise(
        "Score a search at a budget",
        best_within,
        _check_best_within,
        hints=(
            "Each report is one epoch spent. Put them in order of time first.",
            "`max` is unreliable with `nan` in its input: leave those out, after you have cut.",
            "Sort, take `[:budget]`, drop what `math.isnan` finds, and take the `max`.",
        ),
        explanation="Cut first and filter second, since a diverged epoch cost as much as any "
        "other. Every comparison with `nan` is false, so `max` returns it when it comes first.",
    ),
    Exercise(
        "Count the trials that fit",
        trials_at_once,
        _check_trials_at_once,
        hints=(
            "Work out each node alone, and add up.",
            "On a node, divide what it has by what a trial needs. The smallest answer counts.",
            "Skip needs of 0, use `node.get(name, 0)`, and round down with `int(x + 1e-9)`.",
        ),
        explanation="Resources are only bookkeeping: Ray starts a trial where the sums allow, and "
        "does not stop it from using more. An answer of 0 is the search that waits for ever.",
    ),
    Exercise(
        "Survive a kill",
        train_resumably,
        _check_train_resumably,
        hints=(
            "If `path.exists()`, load it and skip the epochs that are done. Save after each epoch.",
            "The state is four things: model, optimizer, epoch, and the random generator.",
            "`torch.get_rng_state()` and `torch.set_rng_state()` carry the generator.",
        ),
        explanation="Whatever the next epoch depends on must be in the file. Writing to another "
        "name and then renaming means that a kill in mid-save leaves the last good file. Tune "
        "does that part for you, by recording a checkpoint only once it is whole.",
    ),
)
