"""Copy a model and run it, whatever form its inputs and outputs take."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from torchclinic._calling import feed, tensors_in
from torchclinic._tensors import has_values
from torchclinic._text import listed
from torchclinic.report import ClinicError


def call(model: nn.Module, example: Any) -> Any:
    """A tuple is positional arguments, and a dictionary keyword arguments."""
    with torch.compiler.set_stance("force_eager"):
        return feed(model, example)


def require_runs(model: nn.Module, example: Any) -> Any:
    try:
        return call(model, example)
    except Exception as error:
        raise ClinicError(
            f"The model does not run on the example input ({type(error).__name__}: "
            f"{listed([error])}). Give a batch on the model's device, or a tuple of arguments."
        ) from error


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. Plain `deepcopy` fails on the computed weights that hooks leave behind."""
    memo: dict[int, Any] = {
        id(tensor): tensor.detach().clone()
        for layer in model.modules()
        for tensor in tensors_in(vars(layer))
        if not tensor.is_leaf
    }
    if not all(map(has_values, model.parameters())):
        raise ClinicError(
            "The model has lazy or meta weights, with no values. Run or load it first."
        )
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ClinicError(
            f"The model cannot be copied ({listed([error])}). Take that attribute off it first."
        ) from error


def make_traceable(probe: nn.Module) -> None:
    """Autograd must see every layer of this private copy, frozen or followed by an in-place one."""
    for parameter in probe.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    for layer in probe.modules():
        if vars(layer).get("inplace") is True:
            vars(layer)["inplace"] = False


def masks_of(model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """(layer's name, layer, tensor's name) for each pruning hook."""
    return [
        (name, layer, hook._tensor_name)
        for name, layer in model.named_modules()
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    ]
