"""Measure and limit the memory that tensors take, with or without a GPU."""

from torchclinic.memory.cards import Gpu, Gpus, gpus
from torchclinic.memory.tracking import Usage, limit, track

__all__ = ["Gpu", "Gpus", "Usage", "gpus", "limit", "track"]
