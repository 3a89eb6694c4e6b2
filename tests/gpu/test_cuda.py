"""What only a real card can show. These need torch and pytest alone."""

import pytest
import torch

import torchclinic as tc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
MIB = 2**20


def test_tracking_agrees_with_the_allocator_through_backward():
    x = torch.ones(4 * MIB, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tc.memory.track() as usage:
        x.sin().cos().sum().backward()
    assert usage.peak == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.05)


def test_the_limit_reaches_the_backward_thread():
    x = torch.ones(4 * MIB, device="cuda", requires_grad=True)
    loss = x.sin().sum()
    with pytest.raises(torch.OutOfMemoryError, match="simulated"), tc.memory.limit(MIB):
        loss.backward()


def test_gpus_finds_torchs_card():
    card = next(card for card in tc.memory.gpus() if card.device == torch.device("cuda:0"))
    assert card.name == torch.cuda.get_device_name(0)


def test_rebind_and_load_follow_a_model_to_the_card():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    assert not tc.optim.audit(model.cuda(), optimizer).ok
    tc.optim.rebind(model, optimizer)
    optimizer.step()
    tc.checkpoints.save(model, "file.pt", optimizer=optimizer)
    drawn = torch.rand(1, device="cuda")
    tc.checkpoints.load(model, "file.pt", optimizer=optimizer)
    assert torch.rand(1, device="cuda") == drawn and tc.optim.audit(model, optimizer).ok


def test_compare_waits_for_queued_work():
    x = torch.ones(4096, 4096, device="cuda")
    tc.profiling.compare({"a": lambda: x @ x, "b": lambda: x @ x}, seconds=0)
    assert torch.cuda.current_stream().query()
