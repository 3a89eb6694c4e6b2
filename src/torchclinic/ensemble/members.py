"""Take modules apart into stacked tensors and blueprints, and put one together again."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic._core.compat.modules import hook_tables
from torchclinic._core.copying import copy_module
from torchclinic._core.tensors import has_values
from torchclinic._text import listed
from torchclinic.ensemble.behaviour import behaviour, refers_to
from torchclinic.ensemble.gradient_hooks import Hooked, has_gradient_hooks, hooks_on
from torchclinic.report import ClinicError

Stack = dict[str, Tensor]


def tensors_of(module: nn.Module) -> Stack:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def stack(members: Sequence[nn.Module]) -> Stack:
    """Copies of the members' parameters and buffers, with a new first dimension."""
    for index, member in enumerate(members):
        if not isinstance(member, nn.Module):
            raise ClinicError(
                f"Member {index} is a {type(member).__name__}. Give a list of nn.Module objects."
            )
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in member.modules()):
            raise ClinicError(
                f"Member {index} holds TorchScript, whose copies cannot be given other weights. "
                "Pass the plain modules, and script `ensemble.member(i)` afterwards."
            )
    own = [tensors_of(member) for member in members]
    if not all(has_values(tensor) for each in own for tensor in each.values()):
        raise ClinicError("A member has lazy or meta tensors. Run each once, on a real device.")
    if sparse := [n for each in own for n, t in each.items() if t.layout != torch.strided]:
        raise ClinicError(
            f"The members' {listed(sparse[:1])} is sparse, and only dense tensors can be stacked. "
            "Register its `.to_dense()`, or keep it as a plain attribute if it never changes."
        )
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


def module_with(blueprint: nn.Module, tensors: Mapping[str, Tensor] | None = None) -> nn.Module:
    """A copy of `blueprint` that holds copies of these tensors, or else of its own."""
    twins = {}
    for name, old in tensors_of(blueprint).items():
        given = old if tensors is None else tensors[name]
        new = given.detach().clone(memory_format=torch.contiguous_format)
        is_parameter = isinstance(old, nn.Parameter)
        twins[id(old)] = nn.Parameter(new, given.requires_grad) if is_parameter else new
    module = copy_module(blueprint, twins)
    if not {*map(id, twins.values())} >= {*map(id, module.parameters())}:
        raise ClinicError(
            "A member has a `__deepcopy__` that ignores its `memo`, so a copy cannot be given "
            "other weights. Pass `memo` on to `copy.deepcopy` there."
        )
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


class Blueprints(tuple[nn.Module, ...]):
    """They never change, and `deepcopy` would leave their lambdas pointing at the originals."""

    def __deepcopy__(self, memo: Any) -> "Blueprints":
        return self


def blueprints(members: Sequence[nn.Module]) -> Blueprints:
    """One for each member. Members that differ only in their tensors' values share theirs."""
    found: dict[Hashable, nn.Module] = {}
    result = []
    for index, member in enumerate(members):
        if hooks := hooks_on(member, f"Member {index}"):
            member = Hooked(member, hooks)
        if (blueprint := found.get(kind := behaviour(member))) is None:
            blueprint = found[kind] = _blueprint(member)
        result.append(blueprint)
    return Blueprints(result)


def _blueprint(member: nn.Module) -> nn.Module:
    blueprint = module_with(member)
    if refers_to(blueprint.modules(), [*member.modules(), *tensors_of(member).values()]):
        raise ClinicError(
            "A member keeps a function that captures the member or a part of it, in such a way "
            "that a copy would still use the original. Make it a method."
        )
    if isinstance(blueprint, Hooked):
        blueprint = blueprint.unpacked()
    if not member.training:  # a blueprint has the modes that it trains in
        blueprint.train()
    return blueprint


def has_aliases(module: nn.Module) -> bool:
    """Whether a list or a function holds one of its tensors, where `functional_call` misses it."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.RNNBase)]
    return refers_to(layers, tensors_of(module).values())


def has_hooks(module: nn.Module) -> bool:
    on_layers = any(any(hook_tables(layer).values()) for layer in module.modules())
    return on_layers or has_gradient_hooks(module)
