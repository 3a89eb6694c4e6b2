from collections import OrderedDict

import pytest
import torch
from torch import nn


@pytest.fixture
def net():
    return nn.Sequential(
        OrderedDict(body=nn.Linear(4, 6), norm=nn.LayerNorm(6), head=nn.Linear(6, 3))
    )


@pytest.fixture
def train():
    def run(model, optimizer, scheduler=None, steps=3):
        def closure():
            optimizer.zero_grad()
            x = torch.arange(20.0).reshape(5, 4).sin().to(next(model.parameters()).dtype)
            loss = (model(x) - 1).square().mean()
            loss.backward()
            return loss

        for _ in range(steps):
            optimizer.step(closure)
            if scheduler is not None:
                scheduler.step()

    return run
