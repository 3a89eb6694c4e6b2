"""torch's other ways to train chapter 06's ensemble. All shuffle, and use every row."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, stack_module_state, vmap
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

BATCH, LR = 32, 0.2
Trainer = Callable[[int], None]  # trains for that many epochs


def loop(
    members: list[nn.Module],
    x: Tensor,
    y: Tensor,
    epochs: int,
    *,
    loss: Callable,
    lr: float,
    optimizer: str = "sgd",
) -> None:
    for member in members:
        updater = (torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam)(
            member.parameters(), lr
        )
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=x.device).split(BATCH):
                updater.zero_grad()
                loss(member(x[rows]), y[rows]).backward()
                updater.step()


def _vmap_step(members: list[nn.Module]) -> tuple[Callable, dict[str, Tensor]]:
    skeleton = copy.deepcopy(members[0]).to("meta")

    def loss_of(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(functional_call(skeleton, parameters, (x,)), y)

    def step(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        gradients, losses = vmap(grad_and_value(loss_of), (0, None, None))(parameters, x, y)
        for name, parameter in parameters.items():
            parameter.sub_(gradients[name], alpha=LR)
        return losses

    return step, {name: p.detach() for name, p in stack_module_state(members)[0].items()}


def textbook(members: list[nn.Module], x: Tensor, y: Tensor) -> Trainer:
    step, parameters = _vmap_step(members)
    loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True)

    def run(epochs: int) -> None:
        for _ in range(epochs):
            for batch in loader:
                step(parameters, *batch)

    return run


def compiled(members: list[nn.Module], x: Tensor, y: Tensor) -> Trainer:
    torch.compiler.reset()
    step, parameters = _vmap_step(members)
    step = torch.compile(step, dynamic=False)

    def run(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=x.device).split(BATCH):
                step(parameters, x[rows], y[rows])

    return run
