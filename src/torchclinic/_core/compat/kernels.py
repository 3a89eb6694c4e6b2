"""The kernels that torch's own optimizers and autograd use, which have only private names."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


@functools.cache
def has_fused_adam(device_type: str) -> bool:
    """Whether this type of device has kernels of its own for it, and not just a fallback."""
    key = torch._C._dispatch_key_for_device(device_type)
    names = ("aten::_fused_adam_", "aten::_fused_adamw_")
    return all(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for name in names)


def fused_adam(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float,
    betas: Sequence[float],
    weight_decay: float,
    eps: float,
    decoupled: bool,
) -> None:
    """One step of Adam, or of AdamW if `decoupled`, on contiguous real tensors of one dtype.

    Each of `steps` holds equal float32 counts, which all go up by one.
    """
    torch._foreach_add_(steps, 1)
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        parameters,
        gradients,
        means,
        squares,
        [],
        [step[0] for step in steps],
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


def softmax_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """Of a softmax over dimension 1."""
    return torch.ops.aten._softmax_backward_data(gradient, output, 1, output.dtype)


def log_softmax_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """Of a log-softmax over dimension 1."""
    return torch.ops.aten._log_softmax_backward_data(gradient, output, 1, output.dtype)
