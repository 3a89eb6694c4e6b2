"""Load whatever people saved into the model at hand, save it cleanly, and look inside files."""

from torchclinic.checkpoints.inspecting import Inspection, inspect
from torchclinic.checkpoints.loading import Loaded, load
from torchclinic.checkpoints.saving import save

__all__ = ["Inspection", "Loaded", "inspect", "load", "save"]
