"""The private parts of `torch.optim`."""

import torch

# Attributes of a scheduler, and so keys of its state dict.
LAST_LR = "_last_lr"
INNER_SCHEDULERS = "_schedulers"


def refresh_lbfgs(optimizer: torch.optim.LBFGS) -> None:
    """Make it forget what it has cached about its parameters."""
    vars(optimizer).update(_params=optimizer.param_groups[0]["params"], _numel_cache=None)
