"""Functions of one entry at a time, each with the kernels of its forward and its backward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_SELU = (1.6732632423543772, 1.0507009873554805)

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Activation:
    """`forward(x, *options, out=)` and `backward(gradient, saved, *options, out=)`.

    What is saved is the input, or with `from_output` the output. `options` has their defaults.
    """

    forward: Kernel
    backward: Kernel
    options: dict[str, Any] = field(default_factory=dict)
    from_output: bool = False


def _into(operator: Any, *constants: Any) -> Kernel:
    """Most backward kernels call their `out` by another name."""
    variant = operator.grad_input
    return lambda *args, out: variant(*args, *constants, grad_input=out)


def _copied(function: Kernel) -> Kernel:
    return lambda *args, out: out.copy_(function(*args))


def _elu(settings: Callable[..., tuple[float, ...]], options: dict[str, Any]) -> Activation:
    def backward(gradient: Tensor, x: Tensor, *given: float, out: Tensor) -> None:
        aten.elu_backward.grad_input(gradient, *settings(*given), False, x, grad_input=out)

    return Activation(
        lambda x, *given, out: aten.elu.out(x, *settings(*given), out=out), backward, options
    )


ACTIVATIONS = {
    "tanh": Activation(torch.tanh, _into(aten.tanh_backward), {}, True),
    "sigmoid": Activation(torch.sigmoid, _into(aten.sigmoid_backward), {}, True),
    "leaky_relu": Activation(
        aten.leaky_relu.out, _into(aten.leaky_relu_backward, False), {"negative_slope": 0.01}
    ),
    "elu": _elu(lambda alpha: (alpha, 1, 1), {"alpha": 1.0}),
    "celu": _elu(lambda alpha: (alpha, 1, 1 / alpha), {"alpha": 1.0}),
    "selu": _elu(lambda: (*_SELU, 1), {}),
    "gelu": Activation(
        lambda x, how, out: aten.gelu.out(x, approximate=how, out=out),
        lambda g, x, how, out: aten.gelu_backward.grad_input(g, x, approximate=how, grad_input=out),
        {"approximate": "none"},
    ),
    "silu": Activation(aten.silu.out, _into(aten.silu_backward)),
    "mish": Activation(aten.mish.out, _copied(aten.mish_backward)),
    "hardswish": Activation(aten.hardswish.out, _copied(aten.hardswish_backward)),
    "hardsigmoid": Activation(aten.hardsigmoid.out, _into(aten.hardsigmoid_backward)),
    "softplus": Activation(
        aten.softplus.out, _into(aten.softplus_backward), {"beta": 1, "threshold": 20}
    ),
    "hardtanh": Activation(
        torch.clamp, _into(aten.hardtanh_backward), {"min_val": -1, "max_val": 1}
    ),
    "relu6": Activation(
        lambda x, out: torch.clamp(x, 0, 6, out=out), _into(aten.hardtanh_backward, 0, 6)
    ),
    "exp": Activation(torch.exp, torch.mul, {}, True),
    "abs": Activation(torch.abs, lambda g, x, out: torch.mul(g, x.sign(), out=out)),
    "sin": Activation(torch.sin, lambda g, x, out: torch.mul(g, x.cos(), out=out)),
    "cos": Activation(torch.cos, lambda g, x, out: torch.mul(g, x.sin().neg_(), out=out)),
    "log": Activation(torch.log, torch.div),
    "log1p": Activation(torch.log1p, lambda g, x, out: torch.div(g, x + 1, out=out)),
    "sqrt": Activation(torch.sqrt, lambda g, y, out: torch.div(g, 2 * y, out=out), {}, True),
    "clamp": Activation(
        torch.clamp,
        lambda g, x, low, high, out: torch.mul(g, x.clamp(low, high) == x, out=out),
        {"min": None, "max": None},
    ),
    "power": Activation(
        torch.pow, lambda g, x, n, out: torch.mul(g, x.pow(n - 1).mul_(n), out=out), {"n": 1}
    ),
    "rsqrt": Activation(
        torch.rsqrt, lambda g, y, out: torch.mul(g, y.pow(3).mul_(-0.5), out=out), {}, True
    ),
}
