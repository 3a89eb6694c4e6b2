"""What docs/ensemble.md promises of `fit`, written with plain PyTorch for one member at a time."""

import copy
import math

import pytest
import torch
from torch import nn

import torchclinic as tc

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
each_engine = pytest.mark.parametrize("engine", ["mlp", "vmap", "loop"])


def members(count=4, outputs=3):
    return [nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)) for _ in range(count)]


def fit(ensemble, *data, **options):
    """A short fit, whose epochs have the orders that `train` draws."""
    ensemble.bootstrap_rows(1)  # draws the ensemble's own seed, if it has none yet
    torch.manual_seed(1)
    return ensemble.fit(*data, **{"lr": 0.1, "epochs": 3, "batch_size": 5, **options})


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def refused(ensemble, words, *data, **options):
    before = copy.deepcopy(ensemble)
    with pytest.raises(tc.ClinicError, match=words):
        fit(ensemble, *data, **options)
    same(ensemble, before)
    assert ensemble.history.epochs == before.history.epochs


def row_weights(y, sample_weight, class_weight, training_y):
    weights = torch.ones(len(y)) if sample_weight is None else torch.as_tensor(sample_weight)
    if class_weight is not None:
        labels, seen = (t.argmax(1) if t[0].numel() > 1 else t.flatten() for t in (y, training_y))
        if class_weight == "balanced":
            class_weight = (1 / seen.long().bincount()).tolist()
        table = class_weight if isinstance(class_weight, dict) else dict(enumerate(class_weight))
        weights = weights * torch.tensor([table.get(int(label), 1.0) for label in labels])
    return weights / weights.mean()


def weighted(loss, output, y, weights):
    if (weights == 1).all():
        return loss(output, y)
    each = weights * torch.stack([loss(output[i : i + 1], y[i : i + 1]) for i in range(len(y))])
    return each.sum() if getattr(loss, "reduction", "") == "sum" else each.mean()


def train(member, x, y, *, loss, lr=0.1, epochs=3, batch_size=5, held=None, sample=None, **options):
    """The member after each epoch, with its training loss and its validation loss."""
    get, member, record = options.get, copy.deepcopy(member), []
    settings = {key: options[key] for key in ("momentum", "weight_decay") if key in options}
    optimizer = OPTIMIZERS[get("optimizer", "sgd")](member.parameters(), lr=lr, **settings)
    weights = row_weights(y, get("sample_weight"), get("class_weight"), y)
    schedule = get("schedule") or (lambda done: 1)
    if schedule == "cosine":
        schedule = lambda done: (1 + math.cos(math.pi * done / epochs)) / 2  # noqa: E731
    torch.manual_seed(1)
    for epoch, order in enumerate([torch.randperm(len(x)) for _ in range(epochs)]):
        optimizer.param_groups[0]["lr"] = lr * schedule(epoch)
        order = order if sample is None else sample[order]
        order = order if held is None else order[~held[order]]
        total, score = 0.0, None
        for rows in order.split(batch_size):
            optimizer.zero_grad()
            value = weighted(loss, member.train()(x[rows]), y[rows], weights[rows])
            value.backward()
            if get("max_grad_norm") is not None:
                nn.utils.clip_grad_norm_(member.parameters(), get("max_grad_norm"))
            optimizer.step()
            total += value.item() * len(rows) / len(order)
        if held is not None:
            own = weights[held] / weights[held].mean()
            score = weighted(loss, member.eval()(x[held]), y[held], own).item()
        elif check := get("validation"):
            own = row_weights(check[1], (*check, None)[2], get("class_weight"), y)
            score = weighted(loss, member.eval()(check[0]), check[1], own).item()
        record.append((copy.deepcopy(member).eval(), total, score))
    return record


def agrees(members, x, y, device="cpu", **options):
    """Fit an ensemble, compare it with separate training, and return both."""
    ensemble = tc.ensemble.Ensemble(members).to(device)
    samples = ensemble.bootstrap_rows(len(x)).cpu() if options.get("bootstrap") else None
    history, records = fit(ensemble, x, y, **options), []
    tolerance = 1e-6 if torch.get_default_dtype() == torch.float64 else 2e-4
    for index, member in enumerate(members):
        own = dict(options)
        for key in ("lr", "weight_decay", "max_grad_norm"):
            if isinstance(own.get(key), list):
                own[key] = own[key][index * len(own[key]) // len(members)]
        if "folds" in own:
            folds = ensemble.folds.cpu()
            own["held"] = folds == index % len(folds.unique())
        record = train(member, x, y, sample=None if samples is None else samples[index], **own)
        epochs = int(history.loss[:, index].isfinite().sum()) if "patience" in own else len(record)
        models, losses, scores = zip(*record[:epochs], strict=True)
        found = ensemble.member(index).cpu().state_dict()
        torch.testing.assert_close(found, models[-1].state_dict(), rtol=tolerance, atol=tolerance)
        if getattr(own["loss"], "reduction", "") != "sum":
            assert history.loss[:epochs, index].tolist() == pytest.approx(losses, rel=tolerance)
            if scores[0] is not None:
                found = history.validation_loss[:epochs, index].tolist()
                assert found == pytest.approx(scores, rel=tolerance)
        records.append(record)
    return ensemble, records
