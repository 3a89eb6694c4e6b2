"""What one call of `fit` was asked to do, checked before anything changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchclinic._core.arguments import check_count
from torchclinic._core.calling import accepts
from torchclinic._core.containers import map_tensors, tensors_in
from torchclinic._core.devices import widest_float
from torchclinic.ensemble.rows import count_rows
from torchclinic.report import ClinicError

Loss = Callable[[Any, Tensor], Tensor]

OPTIMIZERS = ("sgd", "adam", "adamw")


@dataclass(frozen=True)
class Rule:
    """An optimizer's settings. `lr` and `weight_decay` have an entry for each member."""

    name: str
    lr: Tensor
    weight_decay: Tensor
    momentum: float
    betas: tuple[float, float]
    eps: float

    @property
    def moments(self) -> tuple[str, ...]:
        if self.name == "sgd":
            return ("momentum_buffer",) if self.momentum else ()
        return ("exp_avg", "exp_avg_sq", "step")


@dataclass(frozen=True)
class Job:
    """`samples`, under a bootstrap, has a row of row numbers for each member."""

    x: Any
    y: Tensor
    validation: tuple[Any, Tensor] | None
    loss: Loss
    rule: Rule
    batch_size: int
    samples: Tensor | None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        if isinstance(self.loss, type) or not accepts(self.loss, 2):
            raise ClinicError(
                "`loss` must be a function of (output, y), such as nn.CrossEntropyLoss()."
            )

    @property
    def batch_sizes(self) -> list[int]:
        """That of a full batch, and that of the last one if it is short."""
        sizes = {min(self.batch_size, len(self.y)), len(self.y) % self.batch_size}
        return sorted(sizes - {0}, reverse=True)

    @property
    def scoring_rows(self) -> int:
        return max(self.batch_size, 256)


def rule_from(
    name: object, count: int, lr: Any, weight_decay: Any, momentum: Any, betas: Any, eps: Any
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
    rates, decays = _per_member("lr", lr, count), _per_member("weight_decay", weight_decay, count)
    return Rule(
        name, rates, decays, float(momentum), (float(betas[0]), float(betas[1])), float(eps)
    )


def _per_member(name: str, given: Any, count: int) -> Tensor:
    given = given.cpu() if isinstance(given, Tensor) else given
    try:
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        values = torch.tensor(math.nan)
    if values.shape not in ((), (count,)) or not (values.isfinite() & (values >= 0)).all():
        raise ClinicError(
            f"`{name}` must be a number, 0 or more, or a list of {count} such: one for each member."
        )
    return values.expand(count).clone()


def checked_data(what: str, pair: Any, device: torch.device) -> tuple[Any, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ClinicError(f"The {what} data must be two tensors. Give them as `(x, y)`.")
    x, y = pair
    rows = count_rows(f"The {what} x", x)
    if not isinstance(y, Tensor) or not y.ndim:
        raise ClinicError(
            f"The {what} y must be one tensor with a row for each sample. Convert an array with "
            "`torch.as_tensor`, and join several targets as columns."
        )
    if rows != len(y) or not rows:
        raise ClinicError(
            f"The {what} x has {rows:,} rows, and its y {len(y):,}. Give both the same number, "
            "and at least one."
        )
    for name, tensor in (*(("x", each) for each in tensors_in(x)), ("y", y)):
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if is_inexact and not (finite := tensor.isfinite()).all():
            raise ClinicError(
                f"The {what} {name} holds NaN or infinity, first in row "
                f"{int((~finite).nonzero()[0, 0])}. Fill in or drop the missing values."
            )
    return moved(f"The {what} x", x, device), moved(f"The {what} y", y, device)


def moved(name: str, value: Any, device: torch.device) -> Any:
    has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors_in(value))
    if has_float64 and widest_float(device) != torch.float64:
        raise ClinicError(
            f"{name} is float64, which {device.type} does not have. Convert it with `.float()`."
        )
    return map_tensors(lambda tensor: tensor.detach().to(device), value)
