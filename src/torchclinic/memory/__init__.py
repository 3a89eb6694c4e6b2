"""Measure, predict and limit the memory that tensors take, with or without a GPU."""

from torchclinic.memory.batches import max_batch_size
from torchclinic.memory.chunks import backward_in_chunks
from torchclinic.memory.leaks import find_leak
from torchclinic.memory.monitoring import Monitor, monitor
from torchclinic.memory.nvidia_smi import Gpu, Gpus, gpus
from torchclinic.memory.predicting import Prediction, predict_peak
from torchclinic.memory.releasing import release
from torchclinic.memory.tracking import Usage, limit, track

__all__ = [
    "Gpu",
    "Gpus",
    "Monitor",
    "Prediction",
    "Usage",
    "backward_in_chunks",
    "find_leak",
    "gpus",
    "limit",
    "max_batch_size",
    "monitor",
    "predict_peak",
    "release",
    "track",
]
