import pytest
import torch

import torchclinic as tc
from torchclinic.memory import monitoring


def test_the_cards_figures_join_once_cuda_has_started(monkeypatch):
    card = tc.memory.Gpu(0, "GPU-a", "stand-in", 0.5, 900, 1000, torch.device("cuda", 0))
    started = iter([None, torch.device("cuda")])
    monkeypatch.setattr(monitoring, "started_accelerator", lambda: next(started))
    monkeypatch.setattr(monitoring, "gpus", lambda: [card])
    for name, answer in {
        "current_device_index": 0,
        "memory_allocated": 5,
        "memory_reserved": 7,
    }.items():
        monkeypatch.setattr(torch.accelerator, name, lambda answer=answer: answer)
    with tc.memory.monitor() as watched:
        with pytest.raises(tc.ClinicError, match="record"):
            watched.plot()
        watched.record()
        watched.record()
    assert list(watched.series.values()) == [[0, 0], [None, 5], [None, 7], [None, 900]]
    assert len(watched.plot().figure.axes[0].lines) == 4


def test_it_counts_tensors_on_any_device(device):
    with tc.memory.monitor() as watched:
        kept = torch.ones(256, device=device)
        watched.record()
        del kept
        watched.record()
    assert watched.to_dict()["series"]["tensors"] == [1024, 0]
