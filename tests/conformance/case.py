"""What an entry of the zoo is: a model, its batches, its loss, and a sound training step."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy

FEATURES, CLASSES, SAMPLES = 6, 3, 8


def features(samples):
    return torch.randn(samples, FEATURES)


def classes(samples):
    return torch.arange(samples) % CLASSES


@dataclasses.dataclass
class Animal:
    """`inputs` and `targets` take a number of samples, and make tensors on the CPU.

    `pack` turns the inputs into what the tools are given, and `call(model, batch)` runs the model
    on that. A tool may refuse only if it is in `refused_by`, and warn only if it is in `warned_by`.
    """

    model: Callable[[], nn.Module]
    inputs: Callable = features
    targets: Callable = classes
    pack: Callable = lambda x: x
    call: Callable = lambda model, batch: model(batch)
    loss: Callable = cross_entropy
    wrap: Callable = lambda model: model  # applied once the model is on its device
    is_random: bool = False  # two runs of the same batch differ
    is_fresh: bool = False  # it has not taken a step yet
    in_bfloat16: bool = False
    refused_by: tuple[str, ...] = ()
    warned_by: tuple[str, ...] = ()
    needs: str = ""  # a package
    cpu_only: bool = False

    @property
    def is_tabular(self):
        plain = ("inputs", "targets", "pack", "call", "loss")
        return all(getattr(self, name) is getattr(Animal, name) for name in plain)


class Case:
    """An animal on a device, in the middle of its training."""

    def __init__(self, animal, device, seed=0):
        self.animal, self.device, self.seed = animal, device, seed
        torch.manual_seed(seed)
        self.model = animal.wrap(animal.model().to(device))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.99)
        torch.manual_seed(99)
        self.inputs, self.y = animal.inputs(SAMPLES).to(device), animal.targets(SAMPLES).to(device)
        self.x = animal.pack(self.inputs)
        if not animal.is_fresh:
            self.step()

    def twin(self, seed=None):
        """The same again, or with another seed the same architecture."""
        return Case(self.animal, self.device, self.seed if seed is None else seed)

    def loss(self, model=None):
        return self.animal.loss(self.animal.call(model or self.model, self.x), self.y)

    def score(self, model=None):
        """The loss in eval mode, as a number."""
        torch.manual_seed(0)
        return self.loss((model or self.model).eval()).item()

    def step(self, samples=None):
        x, y = self.x, self.y
        if samples is not None:
            x = self.animal.pack(self.animal.inputs(samples).to(self.device))
            y = self.animal.targets(samples).to(self.device)
        self.optimizer.zero_grad()
        self.animal.loss(self.animal.call(self.model, x), y).backward()
        self.optimizer.step()
        self.scheduler.step()
