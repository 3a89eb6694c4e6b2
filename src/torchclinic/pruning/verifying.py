"""Prove that a cut model computes what the full one would without the removed channels.

Running is not enough. After a `chunk` or a channel shuffle, a cut model can run while feeding each
layer the wrong channels. So the full model, with every weight that reads a removed channel set to
zero, must agree with the cut one at each layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchclinic._calling import tensors_in
from torchclinic._wrappers import bare_name
from torchclinic.plan import Plan
from torchclinic.pruning.groups import MIXERS, Group, as_round, removals, weight_dim
from torchclinic.pruning.running import call, copy_of

_OUTPUT = " output"


class _NoChannelStatistics(TorchFunctionMode):
    """These norms rightly change with the number of channels, as do dropout's draws: skip them."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").startswith("dropout"):
            return args[0]
        if func not in (functional.layer_norm, functional.group_norm, functional.rms_norm):
            return func(*args, **kwargs)
        x = args[0].tanh()
        shape = (-1, *[1] * (x.ndim - 2)) if func is functional.group_norm else (args[1])
        if (weight := kwargs.get("weight")) is not None:
            x = x * weight.view(shape)
        return x if (bias := kwargs.get("bias")) is None else x + bias.view(shape)


class Verifier:
    """`model` is a private copy in eval mode."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model, self.example = model, example
        self.trains = False
        with suppress(Exception), _training_branches(model):
            call(model, example)
            self.trains = True

    def objection(self, groups: list[Group]) -> str:
        """Why these groups cannot be cut together, or "" if they can."""
        small = copy_of(self.model)
        # Training can take other branches, such as auxiliary heads.
        for mode in (nullcontext, _training_branches) if self.trains else (nullcontext,):
            try:
                Plan((as_round(self.model, groups),)).apply(small)
                with mode(small):
                    call(small, self.example)
                    found = self._activations(small)
            except Exception:
                return "the model would no longer run: a size is hard-coded, or a branch untraced"
            with mode(self.model), _inputs_silenced(self.model, groups):
                wanted = self._activations(self.model)
            if not self._agrees(found, wanted, groups):
                return "its channels are shuffled, split or mixed in a way that a cut would change"
        return ""

    def _agrees(
        self, found: dict[str, list[Tensor]], wanted: dict[str, list[Tensor]], groups: list[Group]
    ) -> bool:
        outputs_lost = {name: c for (name, side, _), c in removals(groups).items() if side == "out"}
        layers = _layers(self.model)
        for name, tensors in wanted.items():
            if lost := outputs_lost.get(name):
                dim = -1 - len(getattr(layers[name], "kernel_size", ()))
                kept = torch.tensor([i for i in range(tensors[0].shape[dim]) if i not in lost])
                tensors = [tensor.index_select(dim, kept.to(tensor.device)) for tensor in tensors]
            if len(tensors) != len(found[name]) or not all(map(_agree, found[name], tensors)):
                return False
        return True

    def _activations(self, model: nn.Module) -> dict[str, list[Tensor]]:
        seen: dict[str, list[Tensor]] = defaultdict(list)

        def recorder(name: str) -> Callable[..., None]:
            return lambda _, __, output: seen[name].append(output.clone())

        with ExitStack() as stack, _NoChannelStatistics():
            for name, layer in _layers(model).items():
                if isinstance(layer, MIXERS):
                    stack.enter_context(layer.register_forward_hook(recorder(name)))
            torch.manual_seed(0)  # for a model that draws noise even in eval mode
            seen[_OUTPUT] = list(tensors_in(call(model, self.example)))
        return seen


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {bare_name(model, name): layer for name, layer in model.named_modules()}


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or not wanted.is_floating_point():
        return found.shape == wanted.shape
    # Relative to the layer's own scale, which in an untrained network can be minute. A GPU's
    # convolutions round to about three digits.
    coarse = wanted.is_cuda or wanted.element_size() < 4
    found, wanted = (tensor.double().nan_to_num(0, 0, 0) for tensor in (found, wanted))
    return bool((found - wanted).norm() <= (3e-2 if coarse else 1e-3) * wanted.norm())


@contextmanager
def _inputs_silenced(model: nn.Module, groups: list[Group]) -> Iterator[None]:
    layers, earlier = _layers(model), {}
    try:
        for (name, side, _), channels in removals(groups).items():
            if side == "in":
                weight = layers[name].get_parameter("weight")
                dim = weight_dim(layers[name], side)
                indices = [index for index in channels if index < weight.shape[dim]]
                earlier[weight] = weight.data
                weight.data = weight.data.index_fill(
                    dim, torch.tensor(indices).to(weight.device), 0
                )
        yield
    finally:
        for weight, data in earlier.items():
            weight.data = data


@contextmanager
def _training_branches(model: nn.Module) -> Iterator[None]:
    """Take the branches that `forward` takes in training, with BatchNorm and Dropout still off."""
    try:
        for layer in model.modules():
            layer.training = bool(layer._modules)
        yield
    finally:
        for layer in model.modules():
            layer.training = False
