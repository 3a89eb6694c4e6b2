"""Generators, waiting, caches and the widest float, for whichever accelerator there is."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchclinic._text import listed
from torchclinic.report import ClinicError


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def best_device() -> torch.device:
    return accelerator() or torch.device("cpu")


def started_accelerator() -> torch.device | None:
    """The accelerator, if this process uses it. Starting CUDA just to ask would take seconds."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    module = torch.get_device_module(device)
    has_started = getattr(module, "is_initialized", module.is_available)  # MPS needs no start
    return device if has_started() else None


def as_device(given: Any) -> torch.device:
    """A device that torch has heard of. It need not be present."""
    try:
        return torch.device(given)
    except (RuntimeError, TypeError):
        raise ClinicError(
            f'{listed([repr(given)])} is not a device. Give "cpu", "cuda", "mps" or the like.'
        ) from None


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device without it, such as Apple's."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def generator_states() -> dict[str, list[Tensor]]:
    """By type of device, the state of each one's generator. Empty until an accelerator is used."""
    if (device := started_accelerator()) is None:
        return {}
    module = torch.get_device_module(device)
    return {device.type: [module.get_rng_state(index) for index in range(module.device_count())]}


def set_generator_states(states: Mapping[str, Sequence[Tensor]]) -> None:
    """States of devices that this machine lacks are passed over."""
    if any(states.values()) and (device := accelerator()) is not None:
        module = torch.get_device_module(device)
        for index, state in enumerate(states.get(device.type, ())[: module.device_count()]):
            module.set_rng_state(state, index)


def seed_generators(seed: int | None) -> None:
    """Seed an accelerator that is in use. None takes it back to the start of its present seed."""
    if (device := started_accelerator()) is not None:
        module = torch.get_device_module(device)
        seed_all = getattr(module, "manual_seed_all", module.manual_seed)  # MPS has one device
        seed_all(module.initial_seed() if seed is None else seed)


def synchronize() -> None:
    """Wait until the accelerator has done all the work that it was given."""
    if started_accelerator() is None:
        return
    count = torch.accelerator.device_count()
    for index in range(count):
        # Waiting on a GPU that is not in use would create a context on it.
        if count == 1 or torch.accelerator.memory_reserved(index):
            torch.accelerator.synchronize(index)


def empty_cache() -> None:
    if (device := started_accelerator()) is not None:
        getattr(torch.get_device_module(device), "empty_cache", torch.accelerator.empty_cache)()
