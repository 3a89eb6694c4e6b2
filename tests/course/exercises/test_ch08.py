import math
from functools import partial

import pytest
import torch

import torchclinic as tc
from torchclinic.course.exercises import ch08


def with_the_tools(model, optimizer, train_epoch, epochs, path, whole=True):
    parts = {"optimizer": optimizer} if whole else {}
    done = tc.checkpoints.load(model, path, **parts).extra["epoch"] if path.exists() else 0
    for epoch in range(done, epochs):
        train_epoch()
        tc.checkpoints.save(model, path, extra={"epoch": epoch + 1}, **parts)


def pooled(nodes, needs):
    return ch08.trials_at_once([{k: sum(n.get(k, 0) for n in nodes) for k in needs}], needs)


def by_counting(nodes, needs):
    def fits(node, count):
        return all(round(count * n, 6) <= node.get(key, 0) for key, n in needs.items())

    return sum(fits(node, count) for node in nodes for count in range(1, 99))


ANSWERS = [
    ("08.1", lambda r, b: max(0 if math.isnan(s) else s for _, s in sorted(r)[:b]), None),
    ("08.1", lambda r, b: max(s for _, s in r[:b]), "Sort by time"),
    ("08.1", lambda r, b: max(s for _, s in sorted(r)[:b]), "diverged"),
    ("08.2", by_counting, None),
    ("08.2", pooled, "span two nodes"),
    ("08.2", lambda nodes, needs: sum(n["cpu"] // needs["cpu"] for n in nodes), "scarcest"),
    ("08.3", with_the_tools, None),
    ("08.3", partial(with_the_tools, whole=False), "optimizer's state"),
    ("08.3", lambda m, o, train, epochs, p: [train() for _ in torch.arange(epochs)], "5 more"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
