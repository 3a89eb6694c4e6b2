"""The members of a scikit-learn estimator: its own network, or the reader's."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic._core.calling import accepts, evaluating
from torchclinic._core.copying import copy_module
from torchclinic._text import listed
from torchclinic._wrappers import unwrapped
from torchclinic.report import ClinicError


def default_network(widths: Sequence[int], dropout: float) -> nn.Module:
    layers: list[nn.Module] = []
    for sizes in pairwise(widths[:-1]):
        layers += [nn.Linear(*sizes), nn.SiLU(), *[nn.Dropout(dropout)] * bool(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1])).to("cpu", torch.float32)


def fresh_member(module: Any, inputs: int, outputs: int) -> nn.Module:
    """From a module, whose layers start anew, or from a class or a function that builds one."""
    if isinstance(module, nn.Module):
        member = _restarted(module)
    elif accepts(module, 0):
        member = module()
    else:
        member = module(inputs, outputs) if accepts(module, 2) else module
    if not isinstance(member, nn.Module) or not list(member.parameters()):
        raise ClinicError(
            "`module` must be an nn.Module with parameters, or a class or a function that builds "
            "one, from no arguments or from (number of features, number of outputs)."
        )
    return unwrapped(member).cpu().train()  # DataParallel would insist on its own device


def _restarted(module: nn.Module) -> nn.Module:
    if any(map(nn.parameter.is_lazy, module.buffers())):
        raise ClinicError(
            "The module has lazy buffers, which torch cannot copy. Give the class or a function "
            "that builds it."
        )
    member = copy_module(module)
    # Children first, so that a module's own way to start its layers has the last word.
    for layer in reversed(list(member.modules())):
        learns = [parameter.requires_grad for parameter in layer.parameters()]
        if all(learns) and hasattr(layer, "reset_parameters") and callable(layer.reset_parameters):
            layer.reset_parameters()
    return member


def check_restarted(module: Any, members: Sequence[nn.Module]) -> None:
    if len(set(map(id, members))) < len(members):
        raise ClinicError(
            "`module` returns the same network each time, so the members would all start alike. "
            "Build a new one in each call, or give the network itself."
        )
    if not isinstance(module, nn.Module):
        return
    pairs = zip(module.named_parameters(), members[0].parameters(), strict=False)
    kept = [
        name
        for (name, old), new in pairs
        if old.requires_grad and not nn.parameter.is_lazy(old) and old.ndim > 1
        if torch.equal(old.cpu(), new) and (new != new.flatten()[0]).any()
    ]
    if kept:
        warnings.warn(
            f"No `reset_parameters` starts {listed(kept)} anew, so all members begin with its "
            "present values. Give the class or a function that builds the module.",
            stacklevel=5,
        )


def trial_output(member: nn.Module, x: Tensor) -> Tensor:
    """It also gives lazy layers their weights."""
    try:
        with evaluating(member), torch.enable_grad():
            output = member(x.clone())
    except Exception as error:
        raise ClinicError(
            f"The module cannot run on {x.shape[1]:,} features: {type(error).__name__}: "
            f"{listed([error])}. To follow the data, give a function of (number of features, "
            "number of outputs) that builds it."
        ) from error
    if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1] or output.ndim > 2:
        raise ClinicError("The module must return one tensor, of [samples, outputs].")
    return output
