"""SGD, Adam and AdamW as `torch.optim` defines them, for tensors that stack several members."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from torchclinic._core.compat.kernels import fused_adam, has_fused_adam
from torchclinic.ensemble.job import Rule

# A dead unit's moments decay into denormal numbers, on which a CPU is many times slower.
_FLUSH_EVERY, _NEGLIGIBLE = 50, 1e-30

Gradients = dict[int, Tensor]


def are_alike(rule: Rule, members: Tensor, counts: Sequence[Tensor]) -> bool:
    """Whether one setting, and one count of steps in each of `counts`, serves all these members."""
    return all(map(_is_uniform, (rule.lr[members], rule.weight_decay[members], *counts)))


def _is_uniform(values: Tensor) -> bool:
    return bool((values == values[0]).all())


class Updater:
    """`moments` has, for each of the rule's kinds, a tensor for each of `parameters`."""

    def __init__(
        self,
        rule: Rule,
        members: Tensor,
        parameters: Sequence[Tensor],
        moments: Mapping[str, Sequence[Tensor]],
    ) -> None:
        parameters = list(map(_real, parameters))
        moments = {kind: list(map(_real, tensors)) for kind, tensors in moments.items()}
        self.rule, self.parameters, self.moments, self.steps = rule, parameters, moments, 0
        self.members, self.rate, decay = members, math.nan, rule.weight_decay[members]
        self.decays, self.is_shared = bool(decay.any()), are_alike(rule, members, ())
        self.decay = [] if self.is_shared else [_column(decay, p) for p in parameters]
        self.shared_decay = float(decay[0])
        if rule.max_norm is not None:
            self.max_norm = _column(rule.max_norm[members], parameters[0]).flatten()
        self.can_fuse = (
            rule.name != "sgd"
            and has_fused_adam(parameters[0].device.type)
            and all(p.dtype == parameters[0].dtype and p.is_contiguous() for p in parameters)
            and all(map(_is_uniform, moments["step"]))
        )
        self.directions: list[Tensor] = []

    def set_rate(self, rate: float) -> None:
        """The schedule's factor on the learning rates. Call it before the first step."""
        if rate != self.rate:
            self.rate, lr = rate, self.rule.lr[self.members] * rate
            self.shared_lr = float(lr[0])
            self.lr = [] if self.is_shared else [_column(lr, p) for p in self.parameters]

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """A parameter without a gradient is left alone, as in torch. Call it under `no_grad`."""
        if self.rule.max_norm is not None:  # autograd may give two parameters the same tensor
            layout = torch.contiguous_format
            gradients = [g if g is None else g.clone(memory_format=layout) for g in gradients]
        for call in self.calls(gradients):
            call()
        torch.clear_autocast_cache()  # or a block around `fit` would keep the first weights

    def calls(self, gradients: Sequence[Tensor | None]) -> list[Callable[[], None]]:
        """A step, to be run whenever these contiguous tensors are filled. It may change them."""
        given = {index: _real(g) for index, g in enumerate(gradients) if g is not None}
        if not given:
            return []
        calls: list[Callable[[], None]] = []
        if self.rule.max_norm is not None:
            calls.append(partial(self._clip, given))
        if self.can_fuse:
            calls.append(self._fused_adam({index: g.contiguous() for index, g in given.items()}))
        else:
            update = self._sgd if self.rule.name == "sgd" else self._adam
            calls += [partial(update, index, gradient) for index, gradient in given.items()]
        return [*calls, self._flush]

    def _clip(self, gradients: Gradients) -> None:
        """As `clip_grad_norm_` does for one member."""
        count, norm = len(self.members), torch.linalg.vector_norm
        norms = [norm(gradient.reshape(count, -1), dim=1) for gradient in gradients.values()]
        scale = (self.max_norm / norm(torch.stack(norms), dim=0).add_(1e-6)).clamp_(max=1)
        for gradient in gradients.values():
            gradient.mul_(scale.view([-1, *[1] * (gradient.ndim - 1)] if count > 1 else []))

    def _flush(self) -> None:
        self.steps += 1
        if self.steps % _FLUSH_EVERY == 0:
            for kind in ("momentum_buffer", "exp_avg"):
                for moment in self.moments.get(kind, ()):
                    if moment.dtype == torch.float32:
                        torch.hardshrink(moment, _NEGLIGIBLE, out=moment)

    def _decayed(self, index: int, gradient: Tensor) -> Tensor:
        """Apply the weight decay: AdamW's to the parameter, and any other to the gradient."""
        parameter = self.parameters[index]
        if self.decays and self.rule.name == "adamw":
            if self.is_shared:
                parameter.mul_(1 - self.shared_lr * self.shared_decay)
            else:
                parameter.mul_(1 - self.lr[index] * self.decay[index])
        elif self.decays and self.is_shared:
            return gradient.add(parameter, alpha=self.shared_decay)
        elif self.decays:
            return gradient.add(parameter * self.decay[index])
        return gradient

    def _descend(self, index: int, direction: Tensor) -> None:
        if self.is_shared:
            self.parameters[index].sub_(direction, alpha=self.shared_lr)
        else:
            self.parameters[index].addcmul_(direction, self.lr[index], value=-1)

    def _sgd(self, index: int, gradient: Tensor) -> None:
        gradient = self._decayed(index, gradient)
        if self.rule.momentum:
            velocity = self.moments["momentum_buffer"][index]
            gradient = torch.add(gradient, velocity, alpha=self.rule.momentum, out=velocity)
        self._descend(index, gradient)

    def _adam(self, index: int, gradient: Tensor) -> None:
        parameter, (beta1, beta2) = self.parameters[index], self.rule.betas
        mean, square, step = (self.moments[kind][index] for kind in self.rule.moments)
        gradient = self._decayed(index, gradient)
        step.add_(1)
        # A device may have no float64. `expm1` keeps the corrections accurate without it.
        count = step.double() if step.is_cpu or parameter.dtype == torch.float64 else step
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        root = _one_minus_power(beta2, count).sqrt()
        spread = square.sqrt().add_(_column(self.rule.eps * root, parameter))
        size = _column(root / _one_minus_power(beta1, count), parameter)
        self._descend(index, torch.div(mean, spread, out=spread).mul_(size))

    def _fused_adam(self, gradients: Gradients) -> Callable[[], None]:
        """torch's kernel makes one pass over memory, but takes one setting for all members."""
        if not self.is_shared and not self.directions:
            self.directions = list(map(torch.zeros_like, self.parameters))
        targets = self.parameters if self.is_shared else self.directions
        means, squares, steps = (
            [self.moments[kind][index] for index in gradients] for kind in self.rule.moments
        )
        changes = self.decays and self.rule.name == "adam" and not self.is_shared
        inputs = [torch.empty_like(g) if changes else g for g in gradients.values()]
        kernel = fused_adam(
            *([targets[index] for index in gradients], inputs, means, squares, steps),
            betas=self.rule.betas,
            eps=self.rule.eps,
            decoupled=self.rule.name == "adamw" or not self.is_shared,
        )
        if self.is_shared:
            return lambda: kernel(self.shared_lr, self.shared_decay)

        def each_its_own() -> None:
            for (index, gradient), given in zip(gradients.items(), inputs, strict=True):
                if (decayed := self._decayed(index, gradient)) is not gradient:
                    given.copy_(decayed)
            kernel(1.0, 1.0)  # so AdamW forgets its target's values, and leaves the step there
            for index in gradients:
                self.parameters[index].addcmul_(self.directions[index], self.lr[index])

        return each_its_own


def _real(tensor: Tensor) -> Tensor:
    """torch's optimizers treat a complex number as two real ones. The memory is shared."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def _one_minus_power(base: float, count: Tensor) -> Tensor:
    return -torch.expm1(count * (math.log(base) if base else -math.inf))


def _column(values: Tensor, like: Tensor) -> Tensor:
    """One value for each member, shaped to broadcast against `like`."""
    values = values.to(like) if like.is_cpu else values.to(like.dtype).to(like.device)
    return values.view([-1, *[1] * (like.ndim - 1)] if len(values) > 1 else [])
