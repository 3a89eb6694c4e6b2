"""What happened in training."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchclinic._core.packages import require
from torchclinic._core.plain_data import plain_data
from torchclinic._text import counted, listed, printable
from torchclinic.report import ClinicError

if TYPE_CHECKING:
    from torchclinic._core.figures import Picture


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """Every epoch of an ensemble's life, over all calls of `fit`. Epochs count from 1.

    `loss` and `validation_loss` are [epochs, members], with NaN where a member did not train or was
    not scored. `best_epoch` and `best_loss` have an entry for each member: 0 and infinity until it
    has been scored. `stopped` and `diverged` list members. `engine` and `reason` are the latest.
    `validation_metric` and `best_metric` are the same for a `metric`, and NaN without one. With
    one, it is the metric that chooses the best epoch.
    """

    loss: Tensor
    validation_loss: Tensor
    best_epoch: Tensor
    best_loss: Tensor
    stopped: tuple[int, ...] = ()
    diverged: tuple[int, ...] = ()
    engine: str = ""
    reason: str = ""
    validation_metric: Tensor = None  # type: ignore[assignment]
    best_metric: Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        # These may be the lists of `to_dict()`, in which NaN is "nan" and no epochs have no width.
        table = (len(self.loss), members := len(self.best_epoch))
        for name, dtype, shape in (
            ("loss", np.float64, table),
            ("validation_loss", np.float64, table),
            ("best_epoch", np.int64, (members,)),
            ("best_loss", np.float64, (members,)),
            ("validation_metric", np.float64, table),
            ("best_metric", np.float64, (members,)),
        ):
            if not isinstance(given := getattr(self, name), Tensor):
                given = np.full(shape, np.nan) if given is None and "metric" in name else given
                vars(self)[name] = torch.from_numpy(np.array(given, dtype).reshape(shape))
        vars(self).update(stopped=tuple(self.stopped), diverged=tuple(self.diverged))

    @classmethod
    def empty(cls, members: int) -> "History":
        none = torch.empty(0, members, dtype=torch.float64, device="cpu")
        epochs = torch.zeros(members, dtype=torch.long, device="cpu")
        return cls(none, none.clone(), epochs, none.new_full((members,), torch.inf))

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def to_dict(self) -> dict[str, Any]:
        """Data that `json.dumps` accepts, and `History(**data)` reads."""
        return plain_data(self)

    def plot(self) -> "Picture":
        """Each member's losses, with a mark at its best epoch."""
        if not self.epochs:
            raise ClinicError("There is nothing to plot. Call `fit` first.")
        require("matplotlib", "Drawing a figure")
        from torchclinic.ensemble.charts import losses

        return losses(
            self.loss, self.validation_loss, self.best_epoch, self.best_loss, self.diverged
        )

    def __repr__(self) -> str:
        lines = [f"{counted(self.loss.shape[1], 'member')}, {counted(self.epochs, 'epoch')}"]
        if self.engine:
            lines.append(printable(f"engine: {self.engine}, as {self.reason}"))
        if self.stopped:
            lines.append(f"stopped early: {counted(len(self.stopped), 'member')}")
        if self.diverged:
            lines.append(f"diverged: members {listed(self.diverged)}")
        return "\n".join(lines)
