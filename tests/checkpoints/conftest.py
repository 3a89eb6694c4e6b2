import copy
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import torchclinic as tc


@pytest.fixture
def build():
    def new(classes=3):
        layers = OrderedDict(
            body=nn.Linear(4, 6), norm=nn.BatchNorm1d(6), head=nn.Linear(6, classes)
        )
        model = nn.Sequential(layers)
        model(torch.randn(8, 4))  # gives the buffers values of their own
        return model.eval()

    return new


@pytest.fixture
def aged():
    """Date a file or a folder's files long ago, so that `load` waits for no save to end."""

    def backdate(path):
        whole = Path(path).expanduser()
        for file in (whole, *whole.glob("*")):
            os.utime(file, (0, 0))
        return path

    return backdate


@pytest.fixture
def loads(build, aged):
    """Load "file.pt", saving `contents` there first, and require the outputs of `source`."""

    def check(source, contents=None, model=None, path="file.pt", **options):
        if contents is not None:
            torch.save(contents, path)
        model, x = build() if model is None else model, torch.randn(5, 4)
        report = tc.checkpoints.load(model, aged(path), **options)
        assert torch.allclose(model(x), source(x), atol=1e-6)
        return report

    return check


@pytest.fixture
def refuses(build):
    """The same, but require a refusal that says `words` and leaves the model as it was."""

    def check(words, contents=None, model=None, path="file.pt", **options):
        if contents is not None:
            torch.save(contents, path)
        model = build() if model is None else model
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(tc.ClinicError, match=words) as caught:
            tc.checkpoints.load(model, path, **options)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        return str(caught.value)

    return check
