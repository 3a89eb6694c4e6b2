import pytest
import torch
from torch import distributed, nn

import torchclinic as tc

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(("saved_wrapped", "loaded_wrapped"), [(1, 1), (1, 0), (0, 1)])
def test_accelerates_optimizer_and_scheduler(accelerator, saved_wrapped, loaded_wrapped):
    def new(wrapped):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        parts = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return accelerator.prepare(*parts) if wrapped else parts

    def train(model, optimizer, scheduler):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict()

    train(*(theirs := new(saved_wrapped)))
    tc.checkpoints.save(theirs[0], "file.pt", optimizer=theirs[1], scheduler=theirs[2])
    wanted, ours = train(*theirs), new(loaded_wrapped)
    tc.checkpoints.load(ours[0], "file.pt", optimizer=ours[1], scheduler=ours[2])
    torch.testing.assert_close(train(*ours), wanted, rtol=0, atol=0)


def test_rotary_frequencies_of_a_llama_on_the_meta_device():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    source, model = (transformers.LlamaForCausalLM(config) for _ in range(2))
    source.save_pretrained("llama")
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config)
    with pytest.raises(tc.ClinicError, match=r"real device.*rotary_emb\.inv_freq"):
        tc.checkpoints.load(empty, "llama")
    tc.checkpoints.load(model, "llama")
    tokens = torch.arange(9)[None]
    assert torch.equal(model(tokens).logits, source(tokens).logits)


def test_dtensors_are_refused():
    from torch.distributed.tensor import DeviceMesh, distribute_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    tc.checkpoints.save(nn.Linear(2, 2), "whole.pt")
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)  # no sockets
    try:
        sharded = distribute_module(nn.Linear(2, 2), DeviceMesh("cpu", [0, 1]))
        torch.save(sharded.state_dict(), "share.pt")
        for attempt in (
            lambda: tc.checkpoints.save(sharded, "file.pt"),
            lambda: tc.checkpoints.save(nn.Linear(2, 2), "file.pt", extra=[sharded.weight]),
            lambda: tc.checkpoints.load(sharded, "whole.pt"),
            lambda: tc.checkpoints.load(nn.Linear(2, 2), "share.pt"),
        ):
            with pytest.raises(tc.ClinicError, match=r"DTensor.*get_model_state_dict"):
                attempt()
    finally:
        distributed.destroy_process_group()
