"""Tensors of a model that share memory, wholly or through views such as `weight.t()`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchclinic._core.tensors import memory_of, same_values
from torchclinic._text import listed
from torchclinic.checkpoints.target_model import Target, is_ordinary
from torchclinic.report import ClinicError


def check_ties(target: Target, values: dict[str, Any], path: object) -> set[Hashable]:
    """Refuse values that would overwrite each other. Returns the ties that they fill wholly."""
    first: dict[Hashable, str] = {}
    for key, value in values.items():
        other = first.setdefault(target.tie[key], key)
        is_second = other != key and memory_of(value) != memory_of(values[other])
        if is_second and not same_values(value, values[other].to(value.dtype)):
            raise _clash([other, key], path)
    covered = set(first)
    for views in _overlapping(target, first):
        covered.update(target.tie[key] for key in _fill_a_likeness(views, values, path))
    return covered


def _clash(keys: list[str], path: object) -> ClinicError:
    return ClinicError(
        f"The model ties {listed(keys[:1])} to {listed(keys[1:])}, but {path} has different values "
        "for them, so one would overwrite the other. Untie them, or use a checkpoint that was "
        "trained with the tie."
    )


def _overlapping(target: Target, loaded: dict[Hashable, str]) -> Iterator[dict[str, Tensor]]:
    """Groups of different views whose stretches of one storage overlap."""
    storages = defaultdict(list)
    one_key_each = {tie: loaded.get(tie, key) for key, tie in target.tie.items()}
    for key in one_key_each.values():
        if is_ordinary(own := target.state[key]) and own.numel() and target.once_cut(own) is own:
            storages[own.device, own.untyped_storage().data_ptr()].append(key)
    for keys in (keys for keys in storages.values() if len(keys) > 1):
        groups: list[dict[str, Tensor]] = []
        end = 0
        for key in sorted(keys, key=lambda key: target.state[key].data_ptr()):
            own = target.state[key]
            if own.data_ptr() >= end:
                groups.append({})
            groups[-1][key], end = own, max(end, _end(own))
        yield from (group for group in groups if len(group) > 1)


def _end(view: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return view.data_ptr() + (last + 1) * view.element_size()


def _fill_a_likeness(views: dict[str, Tensor], values: dict[str, Any], path: object) -> list[str]:
    """Load into spare bytes that are laid out as the views are. Returns those filled wholly."""
    start = min(view.data_ptr() for view in views.values())
    size = max(map(_end, views.values())) - start
    data, written = torch.zeros(2, size, dtype=torch.uint8, device="cpu").unbind()

    def within(memory: Tensor, view: Tensor) -> Tensor:
        width = view.element_size()
        strides = [step * width for step in view.stride()]
        return memory[view.data_ptr() - start :].as_strided((*view.shape, width), (*strides, 1))

    for key, view in views.items():
        if key in values:
            entries = values[key].detach().to_dense().to(view.dtype)
            flat = entries.clone(memory_format=torch.contiguous_format).view(-1)
            new = flat.view(torch.uint8).view(*view.shape, -1)
            if (within(written, view).bool() & (within(data, view) != new)).any():
                raise _clash([key, *(other for other in views if other != key)], path)
            within(data, view).copy_(new)
            within(written, view).fill_(1)
    return [key for key, view in views.items() if within(written, view).all()]
