"""Put back what a measurement or a check may have disturbed."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


def random_state_restorer() -> Callable[[], None]:
    """A function that puts the generators of Python, NumPy and torch back as they are now."""
    python_state, numpy_state, cpu_state = (
        random.getstate(),
        np.random.get_state(),
        torch.get_rng_state(),
    )
    # Asking for a card's state would start CUDA, which takes seconds and memory.
    card_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        torch.cuda.set_rng_state_all(card_states)

    return restore


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Restore the generators on the way out."""
    restore = random_state_restorer()
    try:
        yield
    finally:
        restore()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a block in eval mode without gradients, then give every submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
