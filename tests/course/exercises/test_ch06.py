from functools import partial

import pytest
import torch
from torch import nn
from torch.func import vmap


def loop(forward, stacked, batches):
    members = [{name: p[i] for name, p in stacked.items()} for i in range(len(batches))]
    return torch.stack(list(map(forward, members, batches)))


def sgd(
    stacked, gradients, rates, scale=lambda g, rates: (g.movedim(0, -1) * rates).movedim(-1, 0)
):
    return {name: p - scale(gradients[name], rates) for name, p in stacked.items()}


def clip(gradients, max_norm, groups=lambda own: [own]):
    """torch's own clipping, applied in place to each group of a member's slices."""
    clipped = {name: gradient.clone() for name, gradient in gradients.items()}
    for member in zip(*clipped.values(), strict=True):
        for group in groups(member):
            clip_together(group, max_norm)
    return clipped


def clip_together(tensors, max_norm):
    parameters = [nn.Parameter(torch.empty_like(tensor)) for tensor in tensors]
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.grad = tensor
    nn.utils.clip_grad_norm_(parameters, max_norm)


def clip_the_stack(gradients, max_norm):
    clip_together(list(gradients.values()), max_norm)
    return gradients


ANSWERS = [
    ("06.1", lambda forward, stacked, x: torch.vmap(forward)(stacked, x), None),
    ("06.1", lambda forward, stacked, x: vmap(forward, (0, None))(stacked, x), "shared"),
    ("06.1", lambda forward, stacked, x: vmap(forward, (0, 1))(stacked, x), "dimension 0"),
    ("06.1", loop, "3 times"),
    ("06.2", sgd, None),
    ("06.2", partial(sgd, scale=torch.mul), "last dimensions"),
    ("06.2", lambda stacked, g, rates: {n: p.sub_(g[n]) for n, p in stacked.items()}, "you change"),
    ("06.3", clip, None),
    ("06.3", partial(clip, groups=lambda own: [[t] for t in own]), "all of its tensors"),
    ("06.3", clip_the_stack, "of its own"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
