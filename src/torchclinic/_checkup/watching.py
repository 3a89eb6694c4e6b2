"""Note what happens to every parameter and layer while a step runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from torchclinic._calling import tensors_in
from torchclinic._checkup.operators import Operators, Origin, is_bad
from torchclinic._optimizers import held
from torchclinic._tensors import has_values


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


@dataclass(frozen=True)
class Call:
    """One run of a BatchNorm or Dropout layer. `learns` is whether gradients pass through it."""

    training: bool
    recording: bool
    learns: bool


def _any(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    return bool((tensor._values() if tensor.is_sparse else tensor).any())


class Watch:
    def __init__(self, root: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.root, self.optimizers = root, optimizers
        self.named = dict(root.named_parameters())
        self.lives: dict[int, Life] = defaultdict(Life)
        self.calls: dict[str, set[Call]] = defaultdict(set)
        self.rates: dict[int, list[float]] = defaultdict(list)
        self.ruin: tuple[int, str, Origin | None] | None = None
        self.bad_gradient: tuple[str, Origin | None] | None = None
        self.bad_loss: Origin | None = None
        self.steps = 0
        self.seen_training: set[int] = set()
        self.operators = Operators(self._place, self._on_read)
        self._running: list[str] = []
        self._updating = False
        self._addresses: dict[int, Life] = {}

    def run(self, step: Callable[[], object]) -> None:
        parameters = {name: p for name, p in self.named.items() if has_values(p)}
        self._addresses = {p.data_ptr(): self.lives[id(p)] for p in parameters.values()}
        before = {name: p.detach().to("cpu", copy=True) for name, p in parameters.items()}
        self.steps += 1
        # Only the latest step's training counts: an earlier one may have left the model in eval.
        self.seen_training.clear()
        for calls in self.calls.values():
            calls -= {call for call in calls if call.recording}
        with ExitStack() as stack:
            for handle in self._hooks(parameters):
                stack.callback(handle.remove)
            with self.operators:
                result = step()
        for tensor in tensors_in(result):
            if tensor.numel() == 1 and is_bad(tensor):
                self.bad_loss = self.bad_loss or self.operators.origin_of(tensor)
        for name, parameter in parameters.items():
            life = self.lives[id(parameter)]
            life.trainable |= parameter.requires_grad
            life.moved |= not torch.equal(before[name], parameter.detach().cpu())
            if self.ruin is None and life.trainable and is_bad(parameter):
                origin = self.operators.origin_of(parameter)
                if is_bad(before[name]):
                    origin = Origin("the weights, which held it before the first step")
                self.ruin = self.steps, name, origin

    def _hooks(self, parameters: dict[str, nn.Parameter]) -> list[Any]:
        handles = []
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                handles.append(parameter.register_hook(partial(self._on_gradient, name)))
                handles.append(parameter.register_post_accumulate_grad_hook(self._on_added))
        for name, layer in self.root.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                handles.append(layer.register_forward_pre_hook(partial(self._on_enter, name)))
                handles.append(layer.register_forward_hook(self._on_leave, always_call=True))
        for optimizer in self.optimizers:
            handles.append(optimizer.register_step_pre_hook(self._before_update))
            handles.append(optimizer.register_step_post_hook(self._after_update))
        return handles

    def _place(self) -> tuple[str, str]:
        if (node := torch._C._current_autograd_node()) is not None:
            return "", f"in the backward pass of {node.name()}"
        if self._running and (layer := self._running[-1]):
            return layer, f"in the layer `{layer}`"
        if self._running:
            return "", "in the model's `forward`"
        return "", "in the optimizer's step" if self._updating else "outside the model"

    def _on_read(self, tensor: Tensor) -> None:
        life = self._addresses.get(tensor.data_ptr())
        if life is not None and self._running:
            life.read = True

    def _on_enter(self, name: str, layer: nn.Module, inputs: Any) -> None:
        self._running.append(name)
        if layer.training:
            self.seen_training.add(id(layer))
        has_modes = isinstance(layer, _BatchNorm) and layer.track_running_stats
        if has_modes or (isinstance(layer, _DropoutNd) and layer.p > 0):
            tensors = [*tensors_in(inputs), *layer.parameters()]
            learns = any(tensor.requires_grad for tensor in tensors)
            self.calls[name].add(Call(layer.training, torch.is_grad_enabled(), learns))

    def _on_leave(self, *_: Any) -> None:
        del self._running[-1:]

    def _on_gradient(self, name: str, gradient: Tensor | None) -> None:
        parameter = self.named[name]
        life = self.lives[id(parameter)]
        if gradient is None:
            return
        with _disable_current_modes():
            life.read = life.got_gradient = True
            life.got_signal |= _any(gradient)
            life.holds_spent_gradient &= _any(parameter.grad)
            if self.bad_gradient is None and is_bad(gradient):
                self.bad_gradient = name, self.operators.origin_of(gradient)

    def _on_added(self, parameter: Tensor) -> None:
        self.lives[id(parameter)].added_since_step = True

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._updating = True
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self.rates[id(parameter)].append(float(group.get("lr") or 0))

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        """Gradients are read afterwards, since an optimizer with a closure makes them itself."""
        self._updating = False
        with _disable_current_modes():
            for parameter in held(optimizer):
                life, has_signal = self.lives[id(parameter)], _any(parameter.grad)
                life.stepped = True
                life.got_gradient |= parameter.grad is not None
                life.got_signal |= has_signal
                life.stepped_with_signal |= has_signal
                life.reused_gradient += (
                    life.holds_spent_gradient and life.added_since_step and has_signal
                )
                life.holds_spent_gradient, life.added_since_step = has_signal, False
