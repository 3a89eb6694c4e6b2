from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy


def predict(model, inputs, mode=torch.inference_mode, training=False, keep=lambda out: out):
    with mode():
        return torch.vstack([keep(model.train(training)(x)) for x in inputs])


def accumulate(model, x, y, chunk_size, weight=None, skip_padding=True, at_the_end=False):
    total = 0
    for x_part, y_part in zip(x.split(chunk_size), y.split(chunk_size), strict=True):
        logits = model(x_part)
        if skip_padding and (y_part < 0).all():
            continue
        share = weight(y_part, y) if weight else (y_part >= 0).sum() / (y >= 0).sum()
        loss = cross_entropy(logits, y_part) * share
        if at_the_end:
            total += loss
        else:
            loss.backward()
    if at_the_end:
        total.backward()


def search(step, most, caught=torch.OutOfMemoryError, jumps=tuple(2**n for n in range(10, -1, -1))):
    best = 0
    for jump in jumps:
        if best + jump <= most:
            try:
                step(best + jump)
                best += jump
            except caught:
                pass
    return best


def halve_inside_except(step, most):
    try:
        step(most)
    except torch.OutOfMemoryError:
        return halve_inside_except(step, most // 2)
    return most


ANSWERS = [
    ("04.1", predict, None),
    ("04.1", partial(predict, mode=torch.enable_grad), "holds the graph"),
    ("04.1", partial(predict, mode=torch.enable_grad, keep=torch.detach), "never builds"),
    ("04.1", partial(predict, training=True), "Dropout off"),
    ("04.1", lambda m, xs: predict(m.requires_grad_(False), xs), "no longer be trained"),
    ("04.2", accumulate, None),
    ("04.2", lambda model, *rest: (model.zero_grad(), accumulate(model, *rest)), "you clear"),
    ("04.2", partial(accumulate, weight=lambda part, y: 1), "2.00 times"),
    ("04.2", partial(accumulate, weight=lambda part, y: 1 / len(y.split(4))), "is short"),
    ("04.2", partial(accumulate, weight=lambda part, y: len(part) / len(y)), "-100"),
    ("04.2", partial(accumulate, at_the_end=True), "inside the loop"),
    ("04.3", search, None),
    ("04.3", partial(search, caught=RuntimeError), "Catch only"),
    ("04.3", partial(search, jumps=[1] * 1000), "over 25"),
    ("04.3", halve_inside_except, "traceback"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
