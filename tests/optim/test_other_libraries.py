"""No false alarm where the optimizer is wrapped or the parameters swapped, and no missed fault."""

import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy

import torchclinic as tc

pytestmark = pytest.mark.slow
X, Y = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 3))


def trained_by(model):
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def problems(report):
    return [finding.code for finding in report.findings if finding.severity != "info"]


def local(model):
    tensors = [p.detach() for p in model.parameters()]
    return [(t.to_local() if hasattr(t, "to_local") else t).clone() for t in tensors]


def check(build, backward=torch.Tensor.backward):
    """`build` gives a model, an optimizer and a scheduler, alike each time."""

    def stepping(model, optimizer, scheduler, clear=True):
        def step():
            backward(cross_entropy(model(X), Y))
            optimizer.step()
            scheduler.step()
            if clear:
                optimizer.zero_grad()

        return step

    ends = []
    for examined in (False, True):
        torch.manual_seed(0)
        model, optimizer, scheduler = parts = build()
        (step := stepping(*parts))()
        with torch.no_grad():
            model(X)  # FSDP2 now holds whole parameters
        if examined:
            assert problems(tc.optim.audit(model, optimizer, scheduler=scheduler)) == []
            assert problems(tc.checkup(model, optimizer, step, scheduler=scheduler)) == []
            assert problems(tc.memory.find_leak(step, steps=6)) == []
            faulty = stepping(*parts, clear=False)
            assert problems(tc.checkup(model, optimizer, faulty)) == ["gradients-not-cleared"]
            with pytest.raises(ZeroDivisionError):
                tc.checkup(model, optimizer, lambda model=model: model(X).size(0) / 0)
        with tc.optim.changes(model) as moved:
            step(), step()
        assert len(moved.parameters) == 4
        ends.append((local(model), scheduler.get_last_lr()))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert problems(tc.optim.audit(net(), optimizer)) == ["stale-optimizer"]


def test_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    check(lambda: accelerator.prepare(*trained_by(net())), accelerator.backward)


def sharded():
    from torch.distributed.fsdp import fully_shard

    model, mesh = net(), distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    return trained_by(model)


def replicated():
    return trained_by(nn.parallel.DistributedDataParallel(net()))


RANK = """
import datetime, runpy, sys
from torch import distributed
tests = runpy.run_path(sys.argv[1])
distributed.init_process_group(
    "gloo", sys.argv[2], datetime.timedelta(seconds=120), world_size=2, rank=int(sys.argv[3])
)
tests["check"](tests["sharded"])
tests["check"](tests["replicated"])
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_fsdp2_and_ddp_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", RANK, __file__, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
