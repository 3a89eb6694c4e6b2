import copy

import numpy as np
import pytest
import torch
from alone import agrees, each_engine, fit, members, refused, same
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import torchclinic as tc
from torchclinic.ensemble import Ensemble

LABELS = torch.tensor([0, 1, 2, 2, 2, 1, 2, 2] * 2)  # folds of 2, 4 and 10 rows


@pytest.fixture
def task():
    return {"x": torch.randn(16, 3), "y": torch.tensor([0, 0, 1, 2] * 4), "loss": cross_entropy}


def margin(output, y):
    return output.softmax(1)[range(len(y)), y].mean()


@each_engine
@pytest.mark.parametrize(
    "options",
    [
        {"folds": 3, "lr": [0.1, 0.3], "weight_decay": [0.2, 0.0]},
        {"folds": 2, "lr": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], "momentum": 0.9},
        {"folds": LABELS, "optimizer": "adamw", "max_grad_norm": [0.1, 9.0], "schedule": "cosine"},
        {"folds": LABELS, "sample_weight": torch.arange(1.0, 17), "class_weight": "balanced"},
        {"folds": 3, "patience": 1, "lr": 0.5, "optimizer": "adam", "epochs": 5},
    ],
    ids=["settings", "members", "uneven", "weights", "patience"],
)
def test_each_member_trains_as_alone_on_its_rows(task, engine, options):
    agrees(members(6), **task, **options, engine=engine)


@each_engine
def test_out_of_fold_asks_the_member_that_held_the_row_out(device, task, engine):
    def make():
        return nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))

    task |= {"folds": LABELS, "metric": margin, "greater_is_better": False, "batch_size": 4}
    ensemble, records = agrees([make() for _ in range(6)], **task, device=device, engine=engine)
    last = ensemble.out_of_fold(task["x"], link=lambda z: z.softmax(1)).cpu()
    best = ensemble.out_of_fold(task["x"], best=True).cpu()
    assert last.shape == (2, 16, 3)
    for i, record in enumerate(records):
        held = i % 3 == LABELS
        outputs = [model(task["x"][held]).detach() for model, *_ in record]
        scores = torch.stack([margin(output, task["y"][held]) for output in outputs])
        assert ensemble.history.validation_metric[:, i].tolist() == pytest.approx(scores, abs=1e-4)
        found = last[i // 3, held], best[i // 3, held]
        wanted = outputs[-1].softmax(1), outputs[scores.argmin()]
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@each_engine
@pytest.mark.parametrize("bootstrap", [False, True])
def test_no_member_learns_from_its_held_out_rows(engine, bootstrap):
    models = [nn.Linear(16, 1, bias=False) for _ in range(6)]
    options = {"loss": mse_loss, "folds": LABELS, "bootstrap": bootstrap, "engine": engine}
    fit(ensemble := Ensemble(models), torch.eye(16), torch.full((16, 1), 9.0), **options)
    moved = torch.cat([ensemble.member(i).weight != m.weight for i, m in enumerate(models)])
    held = torch.arange(6)[:, None] % 3 == LABELS
    assert moved.any(1).all() and not (moved & held).any()
    assert (moved | held).all() != bootstrap


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, lambda y: y[:, None].double()])
def test_a_number_of_folds_is_even_and_stratified(form):
    y = torch.tensor([0] * 31 + [1] * 5 + [2] * 11)
    options = {"loss": lambda z, y: (z[:, 0] - y.flatten()).square().mean(), "epochs": 1}
    fit(ensemble := Ensemble(members(5)), torch.randn(47, 3), form(y), folds=5, **options)
    for rows in (y >= 0, y == 0, y == 1, y == 2):
        counts = ensemble.folds[rows].bincount(minlength=5)
        assert counts.max() - counts.min() <= 1


@each_engine
def test_the_folds_outlast_saving_and_a_further_fit(task, engine):
    task |= {"folds": 2, "shuffle": False, "optimizer": "adam", "bootstrap": True, "engine": engine}
    ensemble = Ensemble(members())
    ensemble.bootstrap_rows(16)
    fit(whole := copy.deepcopy(ensemble), **task, epochs=4)
    fit(ensemble, **task, epochs=2)
    ensemble.save("file.pt")
    loaded = Ensemble.load("file.pt", members(1)[0])
    torch.testing.assert_close(loaded.out_of_fold(task["x"]), ensemble.out_of_fold(task["x"]))
    loaded.fit(**task, lr=0.1, batch_size=5, epochs=2)
    same(loaded, whole)
    assert loaded.folds.equal(whole.folds)


@pytest.mark.slow
def test_labels_and_splitters_give_their_own_folds(task):
    selection = pytest.importorskip("sklearn.model_selection")
    splitter = selection.StratifiedKFold(3, shuffle=True, random_state=0)
    splits, wanted = list(splitter.split(task["x"], task["y"])), np.zeros(16, int)
    for fold, (_, held) in enumerate(splits):
        wanted[held] = fold
    names, years = np.array(["a", "b", "c"])[wanted], np.array([-5, 9, 10])[wanted]
    for folds in (splitter, splits, iter(splits), names, names.tolist(), years, years.tolist()):
        fit(ensemble := Ensemble(members(3)), **task, folds=folds, epochs=1)
        assert ensemble.folds.tolist() == wanted.tolist()
    for folds in (selection.TimeSeriesSplit(3), selection.ShuffleSplit(3, random_state=0)):
        refused(Ensemble(members(3)), "once|rest", **task, folds=folds)
    purged = [(rows[1:], held) for rows, held in splits]
    refused(Ensemble(members(3)), "rest|other", **task, folds=purged)


@pytest.mark.slow
def test_a_splitter_that_needs_groups_is_refused(task):
    splitter = pytest.importorskip("sklearn.model_selection").GroupKFold(3)
    refused(Ensemble(members(3)), "group", **task, folds=splitter)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"folds": 1}, "fold"),
        ({"folds": 4}, "members"),
        ({"folds": 2.5}, "fold"),
        ({"folds": LABELS[1:]}, "fold"),
        ({"folds": np.zeros(16)}, "fold"),
        ({"folds": np.array([0, 1, np.nan, 1] * 4)}, "fold"),
        ({"lr": [0.1, 0.2, 0.3]}, "lr"),
        ({"validation": (torch.eye(3).double(), torch.arange(3))}, "validation"),
        ({"x": torch.ones(2, 3).double(), "y": torch.arange(2)}, "rows"),
        ({"folds": LABELS, "sample_weight": LABELS}, "weight"),
    ],
)
def test_bad_folds_change_nothing(task, change, words):
    refused(ensemble := Ensemble(members(6)), words, **task | {"folds": 3} | change)
    with pytest.raises(tc.ClinicError, match="folds"):
        ensemble.out_of_fold(task["x"])


def test_out_of_fold_needs_the_rows_of_the_fit(task):
    fit(ensemble := Ensemble(members()), **task, folds=2)
    with pytest.raises(tc.ClinicError, match="16"):
        ensemble.out_of_fold(task["x"][:9])
