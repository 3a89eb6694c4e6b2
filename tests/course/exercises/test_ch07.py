import pytest
import torch

from torchclinic.course.exercises import ch07


def switches_back(body, shape):
    mode, count = body.training, body.eval()(torch.ones(2, *shape))[0].numel()
    body.train(mode)
    return count


def last_started(model, x):
    started = []
    for name, layer in model.named_modules():
        layer.register_forward_pre_hook(lambda *_, name=name: started.append(name))
    try:
        model(x)
    except RuntimeError:
        return started[-1]


def from_the_traceback(model, x):
    names = {id(layer): name for name, layer in model.named_modules()}
    try:
        model(x)
    except RuntimeError as error:
        trail, found = error.__traceback__, None
        while trail:
            found, trail = names.get(id(trail.tb_frame.f_locals.get("self")), found), trail.tb_next
        return found


ANSWERS = [
    ("07.1", switches_back, None),
    ("07.1", lambda body, s: body(torch.ones(2, *s))[0].numel(), "running statistics"),
    ("07.1", lambda body, s: body.eval()(torch.ones(1, *s)).numel(), "another mode"),
    (
        "07.2",
        lambda y, n: [i for i, v in enumerate(y.tolist()) if v not in [*range(n), -100]],
        None,
    ),
    ("07.2", lambda y, n: ch07.bad_rows(y, n + 1), "highest class"),
    ("07.2", lambda y, n: (y >= n).nonzero().flatten().tolist(), "Negative"),
    ("07.3", from_the_traceback, None),
    ("07.3", last_started, "still on the model"),
    ("07.3", lambda m, x: (ch07.failing_layer(m, x) or "")[:1] or None, "innermost"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
