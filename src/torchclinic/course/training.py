"""The ordinary training loop, for chapters whose lesson lies elsewhere."""

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from torchclinic._core.calling import evaluating
from torchclinic.course.data import Split


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    split: Split,
    *,
    epochs: int = 1,
    batch_size: int = 64,
    scheduler: LRScheduler | None = None,
) -> list[float]:
    """Train a classifier on its own device, and return the mean loss of each epoch.

    The scheduler steps once an epoch.
    """
    device = next(model.parameters()).device
    model.train()
    losses = []
    for _ in range(epochs):
        total = torch.zeros((), device=device)
        for x, y in split.batches(batch_size, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(y)
        if scheduler is not None:
            scheduler.step()
        losses.append(total.item() / len(split))
    return losses


def accuracy(model: nn.Module, split: Split, *, batch_size: int = 250) -> float:
    """The share of `split` that the model gets right in eval mode. Its modes are restored."""
    device = next(model.parameters()).device
    with evaluating(model):
        right = sum(
            int((model(x.to(device)).argmax(dim=1) == y.to(device)).sum())
            for x, y in split.batches(batch_size)
        )
    return right / len(split)
