"""An MLP's layers with closed-form backward passes. Activations are [members, features, rows]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchclinic._core.compat.kernels import log_softmax_backward, softmax_backward

aten = torch.ops.aten
_SELU = (1.6732632423543772, 1.0507009873554805)


@dataclass(frozen=True)
class Function:
    """`backward` takes the gradient, the input or else the output, and the options."""

    forward: Callable[..., Tensor]
    backward: Callable[..., Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    from_output: bool = False
    in_place: Callable[..., Tensor] | None = None


def _overwriting(operator: Any, *constants: float) -> Callable[..., Tensor]:
    variant = operator.grad_input
    return lambda gradient, saved: variant(gradient, saved, *constants, grad_input=gradient)


ACTIVATIONS = {
    "relu": Function(torch.relu, _overwriting(aten.threshold_backward, 0), {}, True, torch.relu_),
    "tanh": Function(torch.tanh, _overwriting(aten.tanh_backward), {}, True, torch.tanh_),
    "sigmoid": Function(
        torch.sigmoid, _overwriting(aten.sigmoid_backward), {}, True, torch.sigmoid_
    ),
    "leaky_relu": Function(
        functional.leaky_relu,
        lambda g, x, slope: aten.leaky_relu_backward(g, x, slope, False),
        {"negative_slope": 0.01},
    ),
    "elu": Function(
        functional.elu, lambda g, x, a: aten.elu_backward(g, a, 1, 1, False, x), {"alpha": 1.0}
    ),
    "celu": Function(
        functional.celu, lambda g, x, a: aten.elu_backward(g, a, 1, 1 / a, False, x), {"alpha": 1.0}
    ),
    "selu": Function(torch.selu, lambda g, x: aten.elu_backward(g, *_SELU, 1, False, x)),
    "gelu": Function(
        lambda x, how: functional.gelu(x, approximate=how),
        lambda g, x, how: aten.gelu_backward(g, x, approximate=how),
        {"approximate": "none"},
    ),
    "silu": Function(functional.silu, aten.silu_backward),
    "mish": Function(functional.mish, aten.mish_backward),
    "hardswish": Function(functional.hardswish, aten.hardswish_backward),
    "softplus": Function(functional.softplus, aten.softplus_backward, {"beta": 1, "threshold": 20}),
    "hardtanh": Function(
        functional.hardtanh, aten.hardtanh_backward, {"min_val": -1, "max_val": 1}
    ),
    "relu6": Function(functional.relu6, lambda g, x: aten.hardtanh_backward(g, x, 0, 6)),
    "softmax": Function(lambda x: x.softmax(1), softmax_backward, from_output=True),
    "log_softmax": Function(lambda x: x.log_softmax(1), log_softmax_backward, from_output=True),
}


class Activation:
    def __init__(
        self, function: Function, options: tuple[Any, ...], *, may_overwrite: bool
    ) -> None:
        self.function, self.options = function, options
        self.apply = (function.in_place if may_overwrite else None) or function.forward

    def forward(self, x: Tensor) -> Tensor:
        y = self.apply(x, *self.options)
        self.saved = y if self.function.from_output else x
        return y

    def backward(self, gradient: Tensor) -> Tensor:
        saved = self.__dict__.pop("saved")  # so that an idle block holds no activations
        return self.function.backward(gradient, saved, *self.options)


class Dropout:
    def __init__(self, share: float) -> None:
        self.kept = 1 - share

    def forward(self, x: Tensor) -> Tensor:
        self.mask = torch.empty_like(x).bernoulli_(self.kept).div_(self.kept)
        return x * self.mask

    def backward(self, gradient: Tensor) -> Tensor:
        return gradient.mul_(self.__dict__.pop("mask"))


class Linear:
    """With no `gradients` to fill, `backward` adds what it computes straight to the weights."""

    def __init__(self, tensors: list[Tensor], gradients: list[Tensor] | None) -> None:
        self.weight, self.transposed = tensors[0], tensors[0].mT
        self.bias = tensors[1] if len(tensors) > 1 else None
        self.into, self.keep = gradients or tensors, 0 if gradients else 1

    def forward(self, x: Tensor) -> Tensor:
        self.saved = x
        y = torch.bmm(self.weight, x)
        return y if self.bias is None else y.add_(self.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        earlier = torch.bmm(self.transposed, gradient)
        self.into[0].baddbmm_(gradient, self.__dict__.pop("saved").mT, beta=self.keep)
        if self.bias is not None and self.keep:
            self.bias.add_(gradient.sum(2, True))
        elif self.bias is not None:
            torch.sum(gradient, 2, True, out=self.into[1])
        return earlier
