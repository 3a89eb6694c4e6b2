import copy

import pytest
import torch

import torchclinic as tc

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def _agrees(members, x, y, *, loss, lr=0.05, epochs=2, batch_size=4, engine="auto", **options):
    """Fit an ensemble, and compare its weights and losses with those of separate training."""
    ensemble = tc.ensemble.Ensemble(members)
    samples = ensemble.bootstrap_rows(len(x)) if options.get("bootstrap") else None
    torch.manual_seed(1)
    orders = [torch.randperm(len(x)) for _ in range(epochs)]
    torch.manual_seed(1)
    history = ensemble.fit(
        x, y, loss=loss, lr=lr, epochs=epochs, batch_size=batch_size, engine=engine, **options
    )
    for index, member in enumerate(members):
        own = {"lr": lr, **{k: options[k] for k in ("momentum", "weight_decay") if k in options}}
        own = {
            key: value[index] if isinstance(value, list) else value for key, value in own.items()
        }
        alone = copy.deepcopy(member)
        optimizer = OPTIMIZERS[options.get("optimizer", "sgd")](alone.parameters(), **own)
        for epoch, order in enumerate(orders):
            total = 0.0
            for rows in (order if samples is None else samples[index, order]).split(batch_size):
                optimizer.zero_grad()
                value = loss(alone.train()(x[rows]), y[rows])
                value.backward()
                optimizer.step()
                total += value.item() * len(rows) / len(x)
            assert history.loss[epoch, index].item() == pytest.approx(total, rel=1e-6)
        found = ensemble.member(index)
        assert type(found) is type(member)
        torch.testing.assert_close(found.state_dict(), alone.state_dict(), rtol=1e-6, atol=1e-7)
        torch.testing.assert_close(ensemble.eval()(x)[index], found.eval()(x))
        if held_out := options.get("validation"):
            score = loss(found(held_out[0]), held_out[1]).item()
            assert history.validation_loss[-1, index].item() == pytest.approx(score, rel=1e-6)
    return history


@pytest.fixture
def agrees():
    return _agrees


@pytest.fixture(autouse=True)
def _float64(request):
    if "device" not in request.fixturenames:  # it may have none
        torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
