"""Note what happens to every parameter and layer while a step runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchclinic._checkup.operators import Operators, Origin, is_bad
from torchclinic._core.compat.autograd import in_custom_function
from torchclinic._core.compat.dispatch import unobserved
from torchclinic._core.compat.modules import BatchNorm, Dropout
from torchclinic._core.containers import tensors_in
from torchclinic._core.loops import Loop
from torchclinic._core.optimizers import held, innermost
from torchclinic._core.tensors import dense_parts, has_values, host_copy, same_values


@dataclass
class Life:
    """What was seen of one parameter."""

    read: bool = False
    trainable: bool = False
    got_gradient: bool = False
    got_signal: bool = False  # a gradient that was not all zeros
    stepped: bool = False
    stepped_with_signal: bool = False
    moved: bool = False
    reused_gradient: int = 0
    holds_spent_gradient: bool = False
    added_since_step: bool = False
    rates: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Call:
    """One run of a BatchNorm or Dropout layer. `learns` is whether gradients pass through it."""

    training: bool
    recording: bool
    learns: bool


def _any(tensor: Tensor | None) -> bool:
    # A sparse tensor's values come last.
    return tensor is not None and any(bool(part.any()) for part in dense_parts(tensor)[-1:])


class Recorder(Loop):
    def __init__(self, root: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        super().__init__()
        self.root, self.optimizers = root, list(map(innermost, optimizers))
        self.named = dict(root.named_parameters())
        self.lives: dict[int, Life] = defaultdict(Life)
        self.calls: dict[str, set[Call]] = defaultdict(set)
        self.ruin: tuple[int, str, Origin | None] | None = None
        self.bad_gradient: tuple[str, Origin | None] | None = None
        self.bad_loss: Origin | None = None
        self.steps = 0
        self.seen_training: set[int] = set()
        self.operators = Operators(self._place, self._on_read)
        self._layer_names = {id(layer): name for name, layer in root.named_modules()}
        self._addresses: dict[int, Life] = {}
        self._hooked: dict[int, Tensor] = {}
        self._hooks = ExitStack()

    def run(self, step: Callable[[], object]) -> None:
        parameters = {name: p for name, p in self.named.items() if has_values(p)}
        self._addresses = {
            part.data_ptr(): self.lives[id(p)]
            for p in parameters.values()
            for part in dense_parts(p)
        }
        before = {name: host_copy(p) for name, p in parameters.items()}
        self.steps += 1
        # Only the latest step's training counts: an earlier one may have left the model in eval.
        self.seen_training.clear()
        for calls in self.calls.values():
            calls -= {call for call in calls if call.recording}
        with self._hooks:
            self._hooks.callback(self._hooked.clear)
            for name, parameter in parameters.items():
                self._hook(name, parameter)
            with self.following(), self.operators:
                result = step()
        for tensor in tensors_in(result):
            if has_values(tensor) and tensor.numel() == 1 and is_bad(tensor):
                self.bad_loss = self.bad_loss or self.operators.origin_of(tensor)
        for name, parameter in parameters.items():
            life, now = self.lives[id(parameter)], host_copy(parameter)
            # This process's share of a sharded parameter may be empty.
            life.trainable |= parameter.requires_grad and now.numel() > 0
            life.moved |= not same_values(before[name], now)
            if self.ruin is None and life.trainable and is_bad(now):
                origin = self.operators.origin_of(parameter)
                if is_bad(before[name]):
                    origin = Origin("the weights, which held it before the first step")
                self.ruin = self.steps, name, origin

    def _hook(self, name: str, tensor: Tensor) -> None:
        if tensor.requires_grad and id(tensor) not in self._hooked:
            self._hooked[id(tensor)] = tensor
            self._hooks.enter_context(tensor.register_hook(partial(self._on_gradient, name)))
            added = partial(self._on_added, name)
            self._hooks.enter_context(tensor.register_post_accumulate_grad_hook(added))

    def _running_layer(self) -> str | None:
        names = (self._layer_names.get(id(layer)) for layer in reversed(self.running))
        return next((name for name in names if name is not None), None)

    def _place(self) -> tuple[str, str]:
        if node := self.backward_node:
            return "", f"in the backward pass of {node}"
        if (layer := self._running_layer()) is not None:
            return layer, f"in the layer `{layer}`" if layer else "in the model's `forward`"
        return "", "in the optimizer's step" if self.updating else "outside the model"

    def _on_read(self, tensor: Tensor) -> None:
        life = self._addresses.get(tensor.data_ptr())
        if life is not None and self._running_layer() is not None:
            life.read = True

    def before_forward(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if (name := self._layer_names.get(id(layer))) is None:
            return
        if layer.training:
            self.seen_training.add(id(layer))
        has_modes = isinstance(layer, BatchNorm) and layer.track_running_stats
        # Reentrant checkpointing runs a layer without gradients first, and again in backward.
        if (has_modes or (isinstance(layer, Dropout) and layer.p > 0)) and not in_custom_function():
            tensors = [*tensors_in(inputs), *layer.parameters()]
            learns = any(tensor.requires_grad for tensor in tensors)
            self.calls[name].add(Call(layer.training, torch.is_grad_enabled(), learns))

    def after_forward(self, layer: nn.Module) -> None:
        """Under FSDP2 the gradient goes to a whole parameter that stands in for the shard."""
        if (path := self._layer_names.get(id(layer))) is not None:
            for name, parameter in layer.named_parameters(path, recurse=False):
                if name in self.named and parameter.is_leaf and has_values(parameter):
                    self._hook(name, parameter)

    def _on_gradient(self, name: str, gradient: Tensor | None) -> None:
        parameter = self.named[name]
        life = self.lives[id(parameter)]
        if gradient is None:
            return
        with unobserved():
            life.read = life.got_gradient = True
            life.got_signal |= _any(gradient)
            life.holds_spent_gradient &= _any(parameter.grad)
            if self.bad_gradient is None and is_bad(gradient):
                self.bad_gradient = name, self.operators.origin_of(gradient)

    def _on_added(self, name: str, _: Tensor) -> None:
        self.lives[id(self.named[name])].added_since_step = True

    def before_update(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if optimizer in self.optimizers else ():
            for parameter in group["params"]:
                self.lives[id(parameter)].rates.append(float(group.get("lr") or 0))

    def after_update(self, optimizer: Optimizer) -> None:
        """Gradients are read afterwards, since an optimizer with a closure makes them itself."""
        with unobserved():
            for parameter in held(optimizer) if optimizer in self.optimizers else ():
                life, has_signal = self.lives[id(parameter)], _any(parameter.grad)
                life.stepped = True
                life.got_gradient |= parameter.grad is not None
                life.got_signal |= has_signal
                life.stepped_with_signal |= has_signal
                life.reused_gradient += (
                    life.holds_spent_gradient and life.added_since_step and has_signal
                )
                life.holds_spent_gradient, life.added_since_step = has_signal, False
