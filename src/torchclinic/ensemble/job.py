"""What one call of `fit` was asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchclinic.ensemble.metrics import Metric
from torchclinic.ensemble.objective import Objective
from torchclinic.ensemble.sampling import Sampling


@dataclass(frozen=True)
class Rule:
    """An optimizer's settings. `lr`, `weight_decay` and `max_norm` have an entry for each member.

    `schedule` gives the factor on `lr` after so many epochs.
    """

    name: str
    lr: Tensor
    weight_decay: Tensor
    momentum: float
    betas: tuple[float, float]
    eps: float
    max_norm: Tensor | None
    schedule: Callable[[int], float]

    @property
    def moments(self) -> tuple[str, ...]:
        if self.name == "sgd":
            return ("momentum_buffer",) if self.momentum else ()
        return ("exp_avg", "exp_avg_sq", "step")

    @property
    def is_plain_sgd(self) -> bool:
        return not self.moments and self.max_norm is None and not self.weight_decay.any()


@dataclass(frozen=True)
class Data:
    """`weights` has an entry for each row, and their mean is 1."""

    x: Any
    y: Tensor
    weights: Tensor | None = None

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return (self.y,) if self.weights is None else (self.y, self.weights)


@dataclass(frozen=True)
class Job:
    """With folds, `held_out` is `training`, and `sampling` says which rows a member has of each."""

    training: Data
    held_out: Data | None
    sampling: Sampling
    loss: Objective
    metric: Metric | None
    rule: Rule
    batch_size: int

    @property
    def batch_sizes(self) -> list[int]:
        """That of a full batch, and those of the last ones if they are short."""
        counts, size = self.sampling.training_counts, self.batch_size
        sizes = {each for count in counts for each in (min(size, count), count % size)}
        return sorted(sizes - {0}, reverse=True)

    @property
    def scoring_rows(self) -> int:
        return max(self.batch_size, 256)
