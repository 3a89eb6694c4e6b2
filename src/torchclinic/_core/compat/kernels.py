"""The kernels that torch's own optimizers and autograd use, which have only private names."""

import functools
from collections.abc import Callable, Sequence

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
    betas: Sequence[float],
    eps: float,
    decoupled: bool,
) -> Callable[..., None]:
    """A step of Adam, or of AdamW if `decoupled`, to be called with `lr` and `weight_decay`.

    The tensors are contiguous, real and of one dtype. Each of `steps` holds equal float32 counts,
    which all go up by one.
    """
    kernel = functools.partial(
        torch._fused_adamw_ if decoupled else torch._fused_adam_,
        *(parameters, gradients, means, squares, [], [step[0] for step in steps]),
        **{"beta1": betas[0], "beta2": betas[1], "eps": eps, "amsgrad": False, "maximize": False},
    )
    count: Callable[[], object] = functools.partial(torch._foreach_add_, steps, 1)
    if len(steps) == 1:  # a third of the time, which shows in a small model's step
        count = functools.partial(steps[0].add_, steps[0].new_ones(()))

    def step(lr: float, weight_decay: float) -> None:
        count()
        kernel(lr=lr, weight_decay=weight_decay)

    return step


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def softmax_backward(gradient: Tensor, output: Tensor, out: Tensor) -> None:
    """Of a softmax over dimension 1."""
    torch._softmax_backward_data(gradient, output, 1, output.dtype, grad_input=out)


def log_softmax_backward(gradient: Tensor, output: Tensor, out: Tensor) -> None:
    """Of a log-softmax over dimension 1."""
    torch._log_softmax_backward_data(gradient, output, 1, output.dtype, out=out)
