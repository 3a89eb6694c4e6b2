"""Carry the hooks of `Tensor.register_hook`, which no copy of a tensor keeps.

A blueprint holds them in an attribute, so that they are copied with it, and a hook that refers to
its member follows the copy. They are registered on the module that will run.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from torchclinic._core.compat.modules import TENSOR_HOOK_TABLES, hook_tables
from torchclinic._text import listed
from torchclinic.report import ClinicError

Hooks = dict[str, list[Callable[..., Any]]]

_ATTRIBUTE = "torchclinic gradient hooks"
_ON_THE_GRADIENT, _AFTER_ACCUMULATING = TENSOR_HOOK_TABLES


class Hooked(nn.Module):
    """A member beside its hooks, so that they can be compared and copied together."""

    def __init__(self, member: nn.Module, hooks: Hooks) -> None:
        super().__init__()
        self.member, self.hooks, self.training = member, hooks, member.training

    def unpacked(self) -> nn.Module:
        vars(self.member)[_ATTRIBUTE] = self.hooks
        return self.member


def hooks_on(member: nn.Module, whose: str) -> Hooks:
    found = {}
    for name, parameter in member.named_parameters():
        tables = hook_tables(parameter)
        if tables.get(_AFTER_ACCUMULATING):  # most step an optimizer, which knows only the original
            raise ClinicError(
                f"{whose} has a post-accumulate hook on {listed([name])}, which training would "
                "not call. Remove it. To change a gradient, use `register_hook`."
            )
        if hooks := tables.get(_ON_THE_GRADIENT):
            found[name] = list(hooks.values())
    return found


def has_gradient_hooks(blueprint: nn.Module) -> bool:
    return _ATTRIBUTE in vars(blueprint)


def with_gradient_hooks(module: nn.Module) -> nn.Module:
    """Register, on a copy of a blueprint, the hooks that it holds."""
    if hooks := vars(module).pop(_ATTRIBUTE, None):
        for name, parameter in module.named_parameters():
            for hook in hooks.get(name, ()) if parameter.requires_grad else ():
                parameter.register_hook(hook)
    return module


def refuse_hooks_on_stack(weights: Mapping[str, Tensor]) -> None:
    for name, tensor in weights.items():
        if any(hook_tables(tensor).values()):
            raise ClinicError(
                f"The ensemble has a hook on its stacked {listed([name])}, which `fit` would not "
                "call. Register it on each member instead, before you build the ensemble."
            )
