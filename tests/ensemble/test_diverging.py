import pytest
import torch
from alone import each_engine, fit, members, same, train
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import binary_cross_entropy, mse_loss

from torchclinic.ensemble import Ensemble

LOSSES = {
    "mse": mse_loss,
    "bce": lambda z, y: binary_cross_entropy(z.sigmoid(), y),
    "normal": lambda z, y: -Normal(z, 1.0).log_prob(y).mean(),
}
OPTIONS = {
    "plain": {},
    "clipped": {"max_grad_norm": 0.3, "sample_weight": torch.arange(16.0), "momentum": 0.5},
    "folds": {"folds": torch.arange(16) % 2, "patience": 5},
}


def strict(output, y):
    if not output.isfinite().all():
        raise ValueError("Input contains NaN.")  # as scikit-learn's metrics do
    return (output - y).abs().mean()


def survives(models, device="cpu", wild=1, **options):
    """Blow one member up in the middle of an epoch, and compare the rest with separate training."""
    x, y = torch.randn(16, 3), torch.rand(16, 1).round()
    options |= {"metric": strict, "greater_is_better": False}
    options |= {} if "folds" in options else {"validation": (x[:6], y[:6])}
    ensemble, calm = Ensemble(models).to(device), [i for i in range(4) if i != wild]
    decay = [torch.finfo().max ** 0.8 * (i == wild) for i in range(4)]
    with pytest.warns(UserWarning, match=f"diverged to NaN or infinity: {wild}"):
        history = fit(ensemble, x, y, weight_decay=decay, **options)
    assert history.diverged == (wild,) and history.validation_metric[:, calm].isfinite().all()
    for i in calm:
        held = options["folds"] == i % 2 if "folds" in options else None
        model, loss, score = train(models[i], x, y, held=held, **options)[-1]
        same(ensemble.member(i).cpu(), model)
        found = history.loss[-1, i].item(), history.validation_loss[-1, i].item()
        assert found == pytest.approx((loss, score), rel=1e-4)
    wanted = torch.stack([ensemble.member(i).cpu()(x) for i in calm]).mean(0)
    torch.testing.assert_close(ensemble.predict(x.to(device))[0].cpu(), wanted)
    return ensemble, x, y


@each_engine
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("loss", LOSSES)
def test_one_member_stops_no_other(engine, loss, name):
    survives(members(4, 1), loss=LOSSES[loss], engine=engine, **OPTIONS[name])


@each_engine
def test_the_first_member_stops_no_other_under_bce(device, engine):
    models = [nn.Sequential(*model, nn.Sigmoid()) for model in members(4, 1)]
    survives(models, device, wild=0, loss=nn.BCELoss(), engine=engine)


class Checks(nn.Linear):
    def forward(self, x):
        return Normal(super().forward(x), 1.0).mean


def test_a_forward_that_raises_on_nan_stops_no_other():
    survives([Checks(3, 1) for _ in range(4)], wild=0, loss=mse_loss)


@each_engine
@pytest.mark.filterwarnings("ignore:.*diverged")
def test_the_others_go_on_after_saving(engine):
    options = {"loss": LOSSES["bce"], "engine": engine}
    ensemble, x, y = survives(members(4, 1), wild=0, **options)
    ensemble.save("file.pt")
    loaded = Ensemble.load("file.pt", members(1, 1)[0])
    assert fit(loaded, x, y, **options).diverged == (0,)
    same(loaded.member(2), train(ensemble.member(2), x, y, **options)[-1][0])
    assert loaded.predict(x)[0].isfinite().all()


@each_engine
def test_out_of_fold_does_not_fill_in_for_a_lost_member(engine):
    ensemble, x, _ = survives(members(4, 1), loss=mse_loss, engine=engine, **OPTIONS["folds"])
    finite = ensemble.out_of_fold(x)[..., 0].isfinite()
    assert finite.tolist() == [[True, False] * 8, [True] * 16]


def test_an_error_that_is_not_about_nan_is_raised():
    def broken(output, y):
        if next(calls) == 40:
            raise ZeroDivisionError
        return mse_loss(output, y)

    ensemble, calls = Ensemble(members(4, 1)), iter(range(999))
    with pytest.raises(ZeroDivisionError):
        fit(ensemble, torch.randn(16, 3), torch.randn(16, 1), loss=broken, engine="loop")
    assert not ensemble.history.diverged


def test_a_metric_that_is_always_nan_is_reported():
    ensemble, data = Ensemble([torch.nn.Linear(3, 3)]), torch.randn(2, 8, 3).unbind()
    options = {"metric": lambda *_: torch.nan, "greater_is_better": True, "validation": data}
    with pytest.warns(UserWarning, match="NaN for every member"):
        ensemble.fit(*data, loss=torch.nn.MSELoss(), lr=0.1, epochs=2, **options)
