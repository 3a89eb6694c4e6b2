"""Stand-ins for a GPU, so that lessons about one can run without. The notebooks label each use."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchclinic._core.packages import require
from torchclinic._core.patching import swapped


def save_as_if_on(device: str, value: object, path: str | os.PathLike[str]) -> None:
    """`torch.save`, with every tensor labelled as having lived on `device`."""
    with swapped(torch.serialization, "location_tag", lambda _storage: device):
        torch.save(value, path)


@contextmanager
def simulated_card(used_bytes: Callable[[], int], total_bytes: int) -> Iterator[None]:
    """Inside the block, GPUtil runs a stand-in for `nvidia-smi` that reports these figures.

    GPUtil itself is real: it starts the program and parses its answer. Nothing else is affected.
    """
    gputil = require("GPUtil", "A simulated card")

    def run_stand_in(_command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        used, total = round(used_bytes() / 2**20), round(total_bytes / 2**20)
        memory = f"{total}, {used}, {total - used}"
        reply = f"0, GPU-simulated, 0, {memory}, none, Simulated card, 0, Disabled, Disabled, 0"
        return subprocess.Popen([sys.executable, "-S", "-c", f"print({reply!r})"], **options)

    with swapped(sys.modules[gputil.getGPUs.__module__], "Popen", run_stand_in):
        yield
