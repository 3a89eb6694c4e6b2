import subprocess
import sys

import pytest
import torch
from torch import nn

import torchclinic as tc


def run_on(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model.to(device)[3].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(model, optimizer, scheduler):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(6, 4, device=model[0].weight.device)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def test_a_resume_is_exact(device):
    train(**(unbroken := run_on(device)))
    tc.checkpoints.save(path="file.pt", **unbroken)
    wanted, resumed = train(**unbroken), run_on(device)
    report = tc.checkpoints.load(path="file.pt", **resumed)
    assert [finding.code for finding in report.findings] == ["loaded", "resumed"]
    torch.testing.assert_close(train(**resumed), wanted, rtol=0, atol=0)


def test_a_saved_file_names_no_device_and_keeps_its_ties(device):
    train(**(run := run_on(device)))
    tc.checkpoints.save(path="file.pt", **run, extra=[torch.ones(1, device=device)])
    places = set()
    saved = torch.load("file.pt", map_location=lambda data, place: places.add(place) or data)
    assert places == {"cpu"} and {"cuda", device.type} - {"cpu"} <= saved["random"].keys()
    assert saved["model"]["0.weight"].data_ptr() == saved["model"]["3.weight"].data_ptr()


def test_a_generator_of_another_device_is_mentioned(device):
    tc.checkpoints.save(path="file.pt", **run_on(device))
    saved = torch.load("file.pt")
    saved["random"]["other"] = [torch.zeros(8, dtype=torch.uint8)]
    torch.save(saved, "file.pt")
    last = tc.checkpoints.load(path="file.pt", **run_on(device)).findings[-1]
    assert last.code == "no-random-state" and "generator of other" in last.message


ELSEWHERE = """
import torch, torchclinic as tc
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters())
for name in ("ours.pt", "plain.pt"):
    tc.checkpoints.load(model, name, optimizer=optimizer)
    print(model.bias.item())
print(torch.load("ours.pt")["model"]["bias"].item())
"""


@pytest.mark.slow
def test_files_open_on_a_machine_without_the_device(device, monkeypatch):
    if device.type == "cpu":
        pytest.skip("every machine has one")
    model = nn.Linear(1, 1).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    model.bias.sum().backward()
    optimizer.step()
    tc.checkpoints.save(model, "ours.pt", optimizer=optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "plain.pt")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE], text=True)
    assert printed.split() == [str(model.bias.item())] * 3
