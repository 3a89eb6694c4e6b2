"""What happened in training."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchclinic._text import counted, listed, printable
from torchclinic.report import ClinicError

if TYPE_CHECKING:
    from torchclinic._figures import Picture


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """Every epoch of an ensemble's life, over all calls of `fit`. Epochs count from 1.

    `loss` and `validation_loss` are [epochs, members], with NaN where a member did not train or was
    not scored. `best_epoch` and `best_loss` have an entry for each member: 0 and infinity until it
    has been scored. `stopped` and `diverged` list members. `engine` and `reason` are the latest.
    """

    loss: Tensor
    validation_loss: Tensor
    best_epoch: Tensor
    best_loss: Tensor
    stopped: tuple[int, ...] = ()
    diverged: tuple[int, ...] = ()
    engine: str = ""
    reason: str = ""

    @classmethod
    def empty(cls, members: int) -> "History":
        none = torch.empty(0, members, dtype=torch.float64, device="cpu")
        epochs = torch.zeros(members, dtype=torch.long, device="cpu")
        return cls(none, none.clone(), epochs, none.new_full((members,), torch.inf))

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def plot(self) -> "Picture":
        """Each member's losses, with a mark at its best epoch."""
        if not self.epochs:
            raise ClinicError("There is nothing to plot. Call `fit` first.")
        from torchclinic.ensemble.charts import losses

        return losses(self)

    def __repr__(self) -> str:
        lines = [f"{counted(self.loss.shape[1], 'member')}, {counted(self.epochs, 'epoch')}"]
        if self.engine:
            lines.append(printable(f"engine: {self.engine}, as {self.reason}"))
        if self.stopped:
            lines.append(f"stopped early: {counted(len(self.stopped), 'member')}")
        if self.diverged:
            lines.append(f"diverged: members {listed(self.diverged)}")
        return "\n".join(lines)
