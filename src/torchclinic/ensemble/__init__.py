"""Train many small models as one."""

from torchclinic.ensemble.history import History
from torchclinic.ensemble.model import Consensus, Ensemble

__all__ = ["Consensus", "Ensemble", "History"]
