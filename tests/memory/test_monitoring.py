from unittest import mock

import pytest
import torch

import torchclinic as tc
from torchclinic.memory import monitoring


def test_the_cards_figures_join_once_cuda_has_started():
    card = tc.memory.Gpu(0, "GPU-a", "stand-in", 0.5, 900, 1000, torch.device("cuda", 0))
    answers = {
        "is_initialized": True,
        "current_device": 0,
        "memory_allocated": 5,
        "memory_reserved": 7,
    }
    cuda = mock.patch.multiple(
        torch.cuda, **{k: mock.Mock(return_value=v) for k, v in answers.items()}
    )
    with tc.memory.monitor() as watched:
        with pytest.raises(tc.ClinicError, match="record"):
            watched.plot()
        with mock.patch.object(torch.cuda, "is_initialized", return_value=False):
            watched.record()
        with cuda, mock.patch.object(monitoring, "gpus", return_value=[card]):
            watched.record()
    assert list(watched.series.values()) == [[0, 0], [None, 5], [None, 7], [None, 900]]
    assert len(watched.plot().figure.axes[0].lines) == 4
