import copy

import numpy as np
import pytest
import torch
from alone import agrees, each_engine, fit, members, refused, same
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from torchclinic.ensemble import Ensemble


@pytest.fixture
def task():
    x, y = torch.randn(23, 3), torch.tensor([0, 0, 1, 0, 2] * 5)[:23]
    return {"x": x[:16], "y": y[:16], "loss": cross_entropy, "validation": (x[16:], y[16:])}


def margin(output, y):
    return output.softmax(1)[range(len(y)), y].median()


OPTIONS = {
    "cosine": {"schedule": "cosine", "lr": [0.1, 0.2, 0.0, 0.3], "weight_decay": 0.1},
    "warm-up": {"schedule": lambda done: done / 2, "optimizer": "adamw", "weight_decay": 0.3},
    "momentum": {"schedule": lambda done: 0.5**done, "momentum": 0.9},
    "clip": {"max_grad_norm": [0.01, 0.3, 1.0, 99.0], "weight_decay": 0.1},
    "clip-adam": {"max_grad_norm": 0.3, "optimizer": "adam", "weight_decay": 0.1},
    "rows": {"sample_weight": torch.arange(16.0) % 4, "batch_size": 3},
    "balanced": {"class_weight": "balanced", "bootstrap": True},
    "both": {"class_weight": {2: 5.0}, "sample_weight": torch.arange(16.0), "bootstrap": True},
}


@each_engine
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_trains_as_alone(task, engine, name):
    agrees(members(), **task, **OPTIONS[name], engine=engine)


@each_engine
def test_all_options_at_once(device, task, engine):
    task["validation"] += (torch.arange(7.0),)
    task |= OPTIONS["both"] | OPTIONS["cosine"] | {"max_grad_norm": 0.5, "momentum": 0.5}
    agrees(members(), **task, device=device, engine=engine, metric=margin, greater_is_better=True)


@each_engine
def test_clipping_counts_tied_weights_once_and_frozen_ones_never(task, engine):
    def make():
        tied, frozen = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
        return nn.Sequential(tied, nn.LayerNorm(3), frozen, nn.PReLU(), tied)

    agrees([make() for _ in range(4)], **task, max_grad_norm=0.1, engine=engine)


@each_engine
@pytest.mark.parametrize(
    ("loss", "outputs", "target"),
    [
        (nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1), 3, lambda y: y),
        (nn.CrossEntropyLoss(torch.arange(3.0).double(), reduction="sum"), 3, lambda y: y),
        (cross_entropy, 3, lambda y: one_hot(y).double()),
        (
            nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)),
            1,
            lambda y: (y[:, None] > 0).double(),
        ),
        (nn.HuberLoss(), 3, lambda y: one_hot(y).double()),
        (lambda z, y: (z[:, 0] - y).cosh().mean(), 1, lambda y: y.double()),
    ],
    ids=["sum", "weighted sum", "one-hot", "binary", "huber", "custom"],
)
def test_weights_with_each_kind_of_loss(task, engine, loss, outputs, target):
    options = {"sample_weight": torch.rand(16), "class_weight": {1: 3.0}, "engine": engine}
    agrees(members(2, outputs), task["x"], target(task["y"]), loss=loss, epochs=1, **options)


@each_engine
@pytest.mark.parametrize("greater", [True, False])
def test_a_metric_chooses_the_best_epoch_and_when_to_stop(task, engine, greater):
    task |= {"metric": margin, "greater_is_better": greater, "patience": 2, "epochs": 6}
    ensemble, records = agrees(members(), **task, lr=0.7, class_weight=[1, 2, 3], engine=engine)
    history, (x, y) = ensemble.history, task["validation"]
    assert history.stopped
    for i, record in enumerate(records):
        scores, best = [margin(model(x), y).item() for model, *_ in record], 0
        for epoch, score in enumerate(scores):
            assert history.validation_metric[epoch, i].item() == pytest.approx(score)
            best = epoch if (score > scores[best]) == greater else best
            if epoch - best == 2:
                break
        assert history.loss[:, i].isfinite().sum() == epoch + 1
        assert history.best_epoch[i] == best + 1
        assert history.best_metric[i].item() == pytest.approx(scores[best])
        assert history.best_loss[i].item() == pytest.approx(record[best][2])
        same(ensemble.member(i, best=True), record[best][0])


@each_engine
def test_a_schedule_and_a_metric_go_on_after_saving(task, engine):
    task |= OPTIONS["both"] | OPTIONS["momentum"] | {"engine": engine, "shuffle": False}
    task |= {"metric": margin, "greater_is_better": False, "max_grad_norm": 0.5}
    ensemble = Ensemble(members())
    fit(ensemble, **task, epochs=2)
    ensemble.save("file.pt")
    loaded, wanted = Ensemble.load("file.pt", members(1)[0]), copy.deepcopy(ensemble)
    fit(loaded, **task, epochs=2)
    fit(wanted, **task | {"schedule": lambda done: {2: 0.25, 3: 0.125}[done]}, epochs=2)
    same(loaded, wanted)
    scores = loaded.history.validation_metric
    torch.testing.assert_close(scores, wanted.history.validation_metric)
    assert loaded.history.best_epoch.tolist() == (scores.argmin(0) + 1).tolist()


def test_cosine_starts_again_in_each_call(task):
    wanted = copy.deepcopy(ensemble := Ensemble(members()))
    for _ in range(2):
        fit(ensemble, **task, epochs=2, schedule="cosine", shuffle=False)
    fit(wanted, **task, epochs=4, schedule=lambda done: [1, 0.5][done % 2], shuffle=False)
    same(ensemble, wanted)


def test_a_metric_gets_all_rows_and_cannot_spoil_them(task):
    def careless(output, y):
        assert output.shape == (7, 3)
        score = (output.numpy().argmax(1) == y.numpy()).mean()
        y.zero_()
        return score

    x, y = (tensor.clone() for tensor in task["validation"])
    fit(ensemble := Ensemble(members()), **task, metric=careless, greater_is_better=True)
    wanted = (ensemble(x).argmax(2) == y).double().mean(1)
    assert ensemble.history.validation_metric[-1].tolist() == pytest.approx(wanted.tolist())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"schedule": "linear"}, "cosine"),
        ({"schedule": lambda done: -1.0}, "schedule"),
        ({"schedule": lambda done: float("nan")}, "schedule"),
        ({"schedule": torch.optim.lr_scheduler.StepLR}, "schedule"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"max_grad_norm": [1.0, 2.0]}, "max_grad_norm"),
        ({"sample_weight": np.ones(15)}, "sample.weight"),
        ({"sample_weight": np.ones((16, 2))}, "sample.weight"),
        ({"sample_weight": np.arange(16) - 1}, "sample.weight"),
        ({"sample_weight": np.zeros(16)}, "weight"),
        ({"sample_weight": np.full(16, np.nan)}, "sample.weight"),
        ({"class_weight": "auto"}, "balanced"),
        ({"class_weight": [1, 2]}, "class_weight"),
        ({"class_weight": {7: 2.0}}, "class_weight"),
        ({"class_weight": {"1": 2.0}}, "class_weight"),
        ({"class_weight": {1: -2.0}}, "class_weight"),
        (
            {
                "class_weight": "balanced",
                "y": torch.linspace(0, 1, 48).view(16, 3).double(),
                "loss": mse_loss,
                "validation": None,
            },
            "class_weight",
        ),
        ({"class_weight": "balanced", "loss": nn.CrossEntropyLoss(ignore_index=1)}, "ignore"),
        (
            {
                "class_weight": "balanced",
                "loss": nn.CrossEntropyLoss(torch.arange(1.0, 4).double()),
            },
            "weight",
        ),
        ({"class_weight": "balanced", "loss": lambda z, y: cross_entropy(z, y).sqrt()}, "mean"),
        ({"validation": (torch.eye(3).double(), torch.arange(3), torch.ones(2))}, "weight"),
        ({"metric": margin}, "greater_is_better"),
        ({"metric": "accuracy", "greater_is_better": True}, "metric"),
        ({"metric": margin, "greater_is_better": True, "validation": None}, "validation"),
        ({"metric": lambda z, y: z.argmax(1) == y, "greater_is_better": True}, "one number"),
    ],
)
def test_bad_options_change_nothing(task, change, words):
    refused(Ensemble(members()), words, **task | change)
