import ast
import random
from pathlib import Path

import nbformat
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune

import torchclinic as tc
from torchclinic.course import exercises
from torchclinic.course.exercises import ch09


def by_the_tool(model, path):
    tc.checkpoints.load(model, path)
    return model


def lenient(model, path):
    model.load_state_dict(
        {k.removeprefix("module."): v for k, v in torch.load(path).items()}, False
    )
    return model


@torch.no_grad()
def mean_of_means(model, batches):
    return sum(cross_entropy(model.eval()(x), y) for x, y in batches) / len(batches)


def exactly(x, y):
    solved = torch.linalg.lstsq(nn.functional.pad(x, (0, 1), value=1), y[:, None]).solution
    return lambda rows: rows @ solved[:-1] + solved[-1]


def with_sgd(model, x, y):
    model[2] = nn.Linear(8, len(y.unique()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


@torch.inference_mode()
def all_at_once(model, batches):
    x, y = map(torch.cat, zip(*batches, strict=True))
    return cross_entropy(model.eval()(x), y)


def by_slicing(first, second):
    keep = first.weight.square().sum(1).argsort()[first.out_features // 2 :]
    first.weight, first.bias = nn.Parameter(first.weight[keep]), nn.Parameter(first.bias[keep])
    second.weight = nn.Parameter(second.weight[:, keep])
    return nn.Sequential(first, nn.ReLU(), second)


ANSWERS = [
    ("09.1", with_sgd, None),
    ("09.1", lambda m, x, y: m, "wrong outputs"),
    ("09.1", lambda m, x, y: ch09.fine_tune(m.requires_grad_(False), x, y), "as it began"),
    ("09.2", by_the_tool, None),
    ("09.2", lenient, "raise no error"),
    ("09.2", lambda model, path: model, "not the saved model's"),
    ("09.3", all_at_once, None),
    ("09.3", mean_of_means, "batch size"),
    ("09.3", torch.no_grad()(lambda m, b: cross_entropy(m(b[0][0]), b[0][1])), "call to call"),
    ("09.4", lambda a, b: ch09.halve(nn.Linear(4, a.out_features), b), "largest weights"),
    ("09.4", by_slicing, None),
    ("09.4", lambda a, b: nn.Sequential(a, nn.ReLU(), b), "half the arithmetic"),
    ("09.5", lambda x, y: ch09.fit_line(x, y.mean().expand_as(y)), "one value"),
    ("09.5", exactly, None),
    ("09.5", lambda x, y: ch09.fit_line(x, y + 1), "settle"),
    ("09.6", lambda f, w, lr: w - lr * torch.func.grad(lambda w: f(w).sum())(w), None),
    ("09.6", lambda f, w, lr: ch09.step_all(f, w, 0.1), "stack of 4"),
    ("09.6", lambda f, w, lr: ch09.step_all(f, w, -lr), "stack of 1"),
    ("09.7", lambda: random.choice([1e-3, 1e-2]), "hardly ever"),
    ("09.7", lambda: 10 ** random.uniform(-5, -1), None),
    ("09.7", lambda: 10 ** random.uniform(-5, 0), "range"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)


def test_every_patient_in_the_notebook_fails_its_check_with_a_symptom():
    notebook = nbformat.read(Path(__file__).parents[3] / "notebooks" / "09_capstone.ipynb", 4)
    namespace = {"torch": torch, "nn": nn, "cross_entropy": cross_entropy, "prune": prune}
    for cell in notebook.cells:
        if cell.source.startswith("def patient_"):
            exec(ast.unparse(ast.parse(cell.source).body[0]), namespace)
    for number in exercises.of_chapter("09"):
        outcome = exercises.check(number, namespace[f"patient_{number[-1]}"])
        assert outcome.status == "not yet" and "Error" not in outcome.message, outcome
