"""SGD, Adam and AdamW as `torch.optim` defines them, for tensors that stack several members."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchclinic._core.compat.kernels import fused_adam, has_fused_adam
from torchclinic.ensemble.fit_arguments import Rule

# A dead unit's moments decay into denormal numbers, on which a CPU is many times slower.
_FLUSH_EVERY, _NEGLIGIBLE = 50, 1e-30


class Updater:
    """`moments` has, for each of the rule's kinds, a tensor for each of `parameters`."""

    def __init__(
        self,
        rule: Rule,
        members: Tensor,
        parameters: Sequence[Tensor],
        moments: Mapping[str, Sequence[Tensor]],
    ) -> None:
        self.is_complex = any(map(Tensor.is_complex, parameters))
        if self.is_complex:
            parameters = list(map(_real, parameters))
            moments = {kind: list(map(_real, tensors)) for kind, tensors in moments.items()}
        self.rule, self.parameters, self.moments, self.steps = rule, parameters, moments, 0
        lr, decay = rule.lr[members], rule.weight_decay[members]
        self.decays = bool(decay.any())
        self.lr, self.decay = ([_column(v, p) for p in parameters] for v in (lr, decay))
        alike = all(len(v.unique()) == 1 for v in (lr, decay, *moments.get("step", ())))
        self.shared = (float(lr[0]), float(decay[0])) if alike else None
        self.can_fuse = (
            rule.name != "sgd"
            and has_fused_adam(parameters[0].device.type)
            and all(p.dtype == parameters[0].dtype and p.is_contiguous() for p in parameters)
        )

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """A parameter without a gradient is left alone, as in torch. Call it under `no_grad`."""
        given = {index: g for index, g in enumerate(gradients) if g is not None}
        if self.is_complex:
            given = {index: _real(gradient) for index, gradient in given.items()}
        if self.rule.name == "sgd":
            for index, gradient in given.items():
                self._sgd(index, gradient)
        elif self.shared and self.can_fuse and given:
            self._fused_adam(given, *self.shared)
        else:
            for index, gradient in given.items():
                self._adam(index, gradient)
        torch.clear_autocast_cache()  # or a block around `fit` would keep the first weights
        self.steps += 1
        if self.steps % _FLUSH_EVERY == 0:
            for kind in ("momentum_buffer", "exp_avg"):
                for moment in self.moments.get(kind, ()):
                    if moment.dtype == torch.float32:
                        torch.hardshrink(moment, _NEGLIGIBLE, out=moment)

    def _sgd(self, index: int, gradient: Tensor) -> None:
        parameter = self.parameters[index]
        if self.decays:
            gradient = gradient.addcmul(parameter, self.decay[index])
        if self.rule.momentum:
            velocity = self.moments["momentum_buffer"][index]
            gradient = torch.add(gradient, velocity, alpha=self.rule.momentum, out=velocity)
        if self.shared:
            parameter.sub_(gradient, alpha=self.shared[0])
        else:
            parameter.addcmul_(gradient, self.lr[index], value=-1)

    def _adam(self, index: int, gradient: Tensor) -> None:
        parameter, lr, (beta1, beta2) = self.parameters[index], self.lr[index], self.rule.betas
        mean, square, step = (self.moments[kind][index] for kind in self.rule.moments)
        if self.decays and self.rule.name == "adamw":
            parameter.mul_(1 - lr * self.decay[index])
        elif self.decays:
            gradient = gradient.addcmul(parameter, self.decay[index])
        step.add_(1)
        # A device may have no float64. `expm1` keeps the corrections accurate without it.
        count = step.double() if step.is_cpu or parameter.dtype == torch.float64 else step
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        root = _one_minus_power(beta2, count).sqrt()
        spread = square.sqrt().add_(_column(self.rule.eps * root, parameter))
        size = lr * _column(root / _one_minus_power(beta1, count), parameter)
        parameter.addcmul_(torch.div(mean, spread, out=spread), size, value=-1)

    def _fused_adam(self, gradients: dict[int, Tensor], lr: float, decay: float) -> None:
        """torch's kernel makes one pass over memory, but takes one setting for all members."""
        means, squares, steps = (
            [self.moments[kind][index] for index in gradients] for kind in self.rule.moments
        )
        fused_adam(
            [self.parameters[index] for index in gradients],
            [gradient.contiguous() for gradient in gradients.values()],
            means,
            squares,
            steps,
            lr=lr,
            betas=self.rule.betas,
            weight_decay=decay,
            eps=self.rule.eps,
            decoupled=self.rule.name == "adamw",
        )


def _real(tensor: Tensor) -> Tensor:
    """torch's optimizers treat a complex number as two real ones. The memory is shared."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def _one_minus_power(base: float, count: Tensor) -> Tensor:
    return -torch.expm1(count * (math.log(base) if base else -math.inf))


def _column(values: Tensor, like: Tensor) -> Tensor:
    """One value for each member, shaped to broadcast against `like`."""
    values = values.to(like) if like.is_cpu else values.to(like.dtype).to(like.device)
    return values.view([-1, *[1] * (like.ndim - 1)] if len(values) > 1 else [])
