"""The seed of a run, and the one folder that it writes to."""

import os
import random
from pathlib import Path

import numpy as np
import torch

from torchclinic.report import ClinicError


def start() -> int:
    """Seed Python, NumPy and torch, and return the seed: 0, or what `TORCHCLINIC_SEED` says."""
    setting = os.environ.get("TORCHCLINIC_SEED", "").strip() or "0"
    if not setting.isdecimal() or int(setting) >= 2**32:
        raise ClinicError(
            f"TORCHCLINIC_SEED is {setting!r}, which is not a seed. Set it to a whole number "
            f"from 0 to {2**32 - 1}, or unset it."
        )
    seed = int(setting)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def output_dir(name: str) -> Path:
    """Make and return `outputs/<name>`, relative to the working directory."""
    folder = Path("outputs", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ClinicError(
            f"Cannot make the folder {folder} ({error.strerror}). Run the notebook from a "
            "folder that you can write to."
        ) from None
    return folder
