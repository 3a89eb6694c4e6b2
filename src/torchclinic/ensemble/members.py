"""Take modules apart into stacked tensors and blueprints, and put one together again."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchclinic._calling import tensors_in
from torchclinic._text import listed
from torchclinic.report import ClinicError

Stack = dict[str, Tensor]

_NOT_BEHAVIOUR = {"_parameters", "_buffers", "_modules", "training", "_flat_weight_refs"}


def tensors_of(module: nn.Module) -> Stack:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def stack(members: Sequence[nn.Module]) -> Stack:
    """Copies of the members' parameters and buffers, with a new first dimension."""
    for index, member in enumerate(members):
        if not isinstance(member, nn.Module):
            raise ClinicError(
                f"Member {index} is a {type(member).__name__}. Give a list of nn.Module objects."
            )
    own = [tensors_of(member) for member in members]
    if any(is_lazy(tensor) or tensor.is_meta for each in own for tensor in each.values()):
        raise ClinicError("A member has lazy or meta tensors. Run each once, on a real device.")
    if not any(True for _ in members[0].parameters()):
        raise ClinicError("The members have no parameters. Keep layers in an nn.ModuleList.")
    first = _forms(own[0])
    for index, forms in enumerate(map(_forms, own)):
        if forms != first:
            name = next(name for name in first | forms if first.get(name) != forms.get(name))
            raise ClinicError(
                f"The members differ in {listed([name])}: it is {_words(first.get(name))} in "
                f"member 0, and {_words(forms.get(name))} in member {index}. Make one Ensemble "
                "for each architecture."
            )
    with torch.no_grad():
        return {name: torch.stack([each[name] for each in own]) for name in first}


def _forms(tensors: Stack) -> dict[str, tuple[Any, ...]]:
    return {name: (t.shape, t.dtype, t.device, t.requires_grad) for name, t in tensors.items()}


def _words(form: tuple[Any, ...] | None) -> str:
    if form is None:
        return "absent"
    shape, dtype, device, learns = form
    return f"{list(shape)} ({dtype}, {device}, {'trainable' if learns else 'frozen'})"


def build(blueprint: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A copy of `blueprint` that holds copies of these tensors. Tied weights stay tied."""
    twins: dict[int, Any] = {}
    for layer in blueprint.modules():
        for tensor in tensors_in(list(vars(layer).values())):
            if not tensor.is_leaf:  # such as a pruned weight, which `deepcopy` refuses
                twins[id(tensor)] = tensor.detach().clone()
    for name, old in tensors_of(blueprint).items():
        new = tensors[name].detach().clone(memory_format=torch.contiguous_format)
        is_parameter = isinstance(old, nn.Parameter)
        twins[id(old)] = nn.Parameter(new, tensors[name].requires_grad) if is_parameter else new
    module = copy.deepcopy(blueprint, twins)
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # cuDNN wants its weights in one piece
    return module


def modes(module: nn.Module) -> Callable[[bool], nn.Module]:
    """A `module.train` that leaves in eval mode the layers that are so now, as frozen ones are."""
    resting = [layer for layer in module.modules() if not layer.training]

    def switch(training: bool) -> nn.Module:
        module.train(training)
        for layer in resting:
            layer.training = False
        return module

    return switch


def blueprints(members: Sequence[nn.Module]) -> list[nn.Module]:
    """One for each member. Members that differ only in their tensors' values share theirs."""
    found: dict[Hashable, nn.Module] = {}
    kinds = [behaviour(member) for member in members]
    for kind, member in zip(kinds, members, strict=True):
        if kind not in found:
            found[kind] = build(member, tensors_of(member))
            if not member.training:  # a blueprint has the modes that it trains in
                found[kind].train()
    return [found[kind] for kind in kinds]


def behaviour(module: nn.Module) -> tuple[Any, ...]:
    """Everything but the tensors' values that could affect `forward`. In doubt, two differ."""
    own = {id(value): name for name, value in tensors_of(module).items()}
    own |= {id(layer): f"layer {name}" for name, layer in module.named_modules()}

    def summary(value: Any, depth: int = 6) -> Any:
        if value is None or isinstance(
            value, bool | int | float | str | torch.dtype | torch.device
        ):
            return value
        if id(value) in own or not depth:
            return own.get(id(value), id(value))
        if isinstance(value, dict):
            return tuple((key, summary(item, depth - 1)) for key, item in value.items())
        if isinstance(value, list | tuple | set):
            return tuple(summary(item, depth - 1) for item in value)
        if isinstance(value, Tensor):
            return value.shape, hash(value.detach().to("cpu", torch.cdouble).numpy().tobytes())
        if isinstance(value, FunctionType):
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            if any(id(each) in own for each in captured):
                raise ClinicError(
                    f"A member keeps a function, `{value.__name__}`, that captures the member or a "
                    "part of it, so a copy would still use the original. Make it a method."
                )
            parts = [captured, value.__defaults__, value.__kwdefaults__]
            return value.__code__, summary(parts, depth - 1)
        if isinstance(value, MethodType):
            return value.__func__, summary(value.__self__, depth - 1)
        if isinstance(value, partial):
            return summary([value.func, value.args, value.keywords], depth - 1)
        if hasattr(value, "__dict__") and not callable(value):  # such as a configuration
            return type(value), summary(vars(value), depth - 1)
        return id(value)

    return tuple(
        (
            name,
            type(layer),
            layer.training or not module.training,
            summary([*layer._parameters.values(), *layer._modules.values()]),
            # Most of a module's attributes are empty tables of hooks.
            *(
                (key, summary(value))
                for key, value in vars(layer).items()
                if key not in _NOT_BEHAVIOUR and not (isinstance(value, dict | set) and not value)
            ),
        )
        for name, layer in module.named_modules()
    )
