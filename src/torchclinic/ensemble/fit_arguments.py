"""The optimizer's arguments to `fit`, checked before anything changes."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchclinic._core.calling import accepts
from torchclinic._text import listed
from torchclinic.ensemble.job import Rule
from torchclinic.report import ClinicError

OPTIMIZERS = ("sgd", "adam", "adamw")


def rule_from(
    name: object,
    members: int,
    folds: int,
    *,
    lr: Any,
    weight_decay: Any,
    max_grad_norm: Any,
    momentum: Any,
    betas: Any,
    eps: Any,
    schedule: Callable[[int], float],
) -> Rule:
    if not isinstance(name, str) or name.lower() not in OPTIMIZERS:
        raise ClinicError(f'optimizer is {name!r}. Give "sgd", "adam" or "adamw".')
    name = name.lower()
    shares = [momentum, *betas] if isinstance(betas, tuple | list) else []
    if len(shares) != 3 or not all(isinstance(s, Real) and 0 <= float(s) < 1 for s in shares):
        raise ClinicError("`momentum`, and each of the two `betas`, must be from 0 to below 1.")
    if not isinstance(eps, Real) or not 0 < float(eps) < math.inf:
        raise ClinicError(f"eps is {eps!r}. Give a small positive number, such as 1e-8.")
    if momentum and name != "sgd":
        raise ClinicError('`momentum` is for "sgd". Adam takes `betas`.')
    if weight_decay is None:
        weight_decay = 0.01 if name == "adamw" else 0.0  # torch's defaults
    rates = _per_member("lr", lr, members, folds)
    decays = _per_member("weight_decay", weight_decay, members, folds)
    norms = None
    if max_grad_norm is not None:
        norms = _per_member("max_grad_norm", max_grad_norm, members, folds, finite=False)
        if not norms.all():
            raise ClinicError("`max_grad_norm` is 0, which stops all learning. For none, give inf.")
    pair = float(betas[0]), float(betas[1])
    return Rule(name, rates, decays, float(momentum), pair, float(eps), norms, schedule)


def numbers(given: Any) -> Tensor:
    """A float64 copy on the CPU, or NaN for what is no number."""
    try:
        given = given.detach().cpu().double().numpy() if isinstance(given, Tensor) else given
        return torch.from_numpy(np.array(given, float))
    except (TypeError, ValueError, RuntimeError):
        return torch.tensor(math.nan, device="cpu")


def _per_member(name: str, given: Any, members: int, folds: int, *, finite: bool = True) -> Tensor:
    values, settings = numbers(given), members // folds
    is_good = (values >= 0).all() and not isinstance(given, str)
    if (
        values.shape not in ((), (members,), (settings,))
        or not is_good
        or (finite and values.isinf().any())
    ):
        raise ClinicError(
            f"`{name}` must be a number, 0 or more, or a list of {settings} such: one for each "
            f"{'member' if folds == 1 else 'setting'}."
        )
    return values.flatten().repeat_interleave(members // values.numel())


def schedule_from(given: Any, done: int, epochs: int) -> Callable[[int], float]:
    """The factor on `lr` after so many epochs. `done` of them came before this call."""
    if given is None:
        return lambda _: 1.0
    if isinstance(given, str) and given == "cosine":
        return lambda epoch: (1 + math.cos(math.pi * (epoch - done) / epochs)) / 2
    if isinstance(given, type) or not accepts(given, 1):
        raise ClinicError(
            f'schedule is {listed([repr(given)])}. Give "cosine", or a function from the number of '
            "epochs done to a factor on `lr`, as for LambdaLR: `lambda done: 0.95**done`."
        )

    def factor(epoch: int) -> float:
        if (value := numbers(found := given(epoch))).ndim or not 0 <= value < math.inf:
            raise ClinicError(
                f"`schedule({epoch})` is {listed([repr(found)])}. It must give one number, 0 or "
                "more, by which `lr` is multiplied."
            )
        return float(value)

    return factor
