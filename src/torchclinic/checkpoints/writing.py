"""Copy a matched state dict into a model."""

from collections import defaultdict
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from torchclinic._text import listed


def write_into(model: nn.Module, state: dict[str, Any]) -> None:
    """Like `load_state_dict(state, strict=False)`, except that a key which is left over raises."""
    if type(model).load_state_dict is nn.Module.load_state_dict:
        unexpected = _load_linearly(model, state)
    else:
        unexpected = getattr(model.load_state_dict(state, strict=False), "unexpected_keys", [])
    if unexpected:
        raise RuntimeError(f"the model did not accept {listed(unexpected)}")

    # These hooks wait for the layer's next call, and attention never calls its `out_proj`.
    for layer in model.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm):
                hook(layer, ())


def _load_linearly(model: nn.Module, state: dict[str, Any]) -> list[str]:
    """torch scans all of a module's keys once for each child. This deals them out in one pass."""
    metadata = getattr(state, "_metadata", {})
    result = _IncompatibleKeys([], [])
    errors: list[str] = []

    def visit(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(
            own, prefix, metadata.get(prefix[:-1], {}), True, *result, errors
        )
        shares: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items():  # only now, since the module's hooks may have renamed them
            shares[key[len(prefix) :].partition(".")[0]][key] = value
        for name, child in module._modules.items():
            if child is not None:
                visit(child, shares[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, result)

    visit(model, dict(state), "")
    if errors:
        raise RuntimeError(" ".join(errors))
    return result.unexpected_keys
