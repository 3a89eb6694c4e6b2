"""What only a real card can show. These need torch and pytest alone."""

import subprocess
import sys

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


def test_a_real_out_of_memory_error_is_recovered_from():
    model = torch.nn.Sequential(torch.nn.Linear(64, 2**16), torch.nn.Linear(2**16, 2)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(2**14, 64, device="cuda"), torch.randint(2, (2**14,), device="cuda")
    loss, weight = torch.nn.CrossEntropyLoss(), model[0].weight.detach().clone()

    def step(size):
        optimizer.zero_grad()
        loss(model(x[:size]), y[:size]).backward()
        optimizer.step()

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError) as raised:
            step(len(x))
        assert tc.errors.explain(raised.value).findings[0].code == "out-of-memory"
        del raised
        size = tc.memory.max_batch_size(step, model=model, optimizer=optimizer, cap=len(x))
        assert 1 < size < len(x) and torch.equal(model[0].weight, weight) and not optimizer.state
        step(size)
        assert tc.memory.backward_in_chunks(model, x, y, loss=loss) > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_prediction_agrees_with_the_allocator():
    layer = torch.nn.Linear(8, 8, device="cuda")
    layer(torch.ones(8, 8, device="cuda")).sum().backward()  # cuBLAS takes its workspaces now
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(2048, 4096, device="cuda")
    predicted = tc.memory.predict_peak(model, x, optimizer=optimizer).peak
    for _ in range(2):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    assert predicted == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.1)


def test_a_device_side_assert_is_explained():
    code = (
        "import torch; x = torch.ones(1, 3, device='cuda');"
        "print(torch.nn.functional.cross_entropy(x, torch.tensor([3], device='cuda')))"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    found = tc.errors.explain(ended.stderr).findings[0]
    assert found.code == "device-side-assert" and "class label" in found.message
