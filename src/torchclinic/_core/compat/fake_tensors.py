"""The private parts of fake tensors, which have shapes but no memory. Slow to import."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils import _foreach_utils

from torchclinic._core.patching import swapped

# What `nn.Bilinear` runs, forward and backward, and the backward of the CPU's fused attention.
TRILINEAR = torch.ops.aten._trilinear.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@contextmanager
def faking() -> Iterator[None]:
    """Every tensor made in the block is fake, and a real one is read as if it were."""
    log = logging.getLogger(fake_tensor.__name__)  # it logs a traceback for what it then raises
    with swapped(log, "disabled", True), fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        yield


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def defaults_to_foreach(device: torch.device) -> bool:
    """Whether torch's optimizers update all parameters at once on this kind of device."""
    return device.type in _foreach_utils._get_foreach_kernels_supported_devices()
