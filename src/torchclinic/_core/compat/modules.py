"""The private parts of `torch.nn`."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import batchnorm, conv, dropout
from torch.nn.utils.prune import BasePruningMethod

BatchNorm = batchnorm._BatchNorm
BatchOrInstanceNorm = batchnorm._NormBase
Convolution = conv._ConvNd
Dropout = dropout._DropoutNd

# The attributes in which a module registers its children, parameters and buffers.
TABLES = ("_modules", "_parameters", "_buffers")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
# A recurrent layer's weak references to its own weights.
RNN_WEIGHT_REFERENCES = "_flat_weight_refs"


def hook_tables(holder: nn.Module | Tensor) -> dict[str, dict[int, Any]]:
    """The live tables of hooks on a module or a tensor, by attribute. A tensor may have none."""
    names = TENSOR_HOOK_TABLES if isinstance(holder, Tensor) else HOOK_TABLES
    return {name: table for name in names if (table := getattr(holder, name, None)) is not None}


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def masked_names(module: nn.Module) -> list[str]:
    """The module's own tensors that `torch.nn.utils.prune` has a hook on."""
    hooks = forward_pre_hooks(module)
    return [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """The module's own buffers that were registered with `persistent=False`."""
    return module._non_persistent_buffers_set
