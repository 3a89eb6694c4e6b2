"""Exact comparisons of tensors."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy


def has_values(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and not tensor.is_meta


def same_values(first: Tensor, second: Tensor) -> bool:
    """Equal in shape, type and every entry, wherever they live. NaN equals NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.layout != torch.strided or second.layout != torch.strided:
        first, second = first.to_dense(), second.to_dense()
    second = second.to(first.device)
    if torch.equal(first, second):
        return True
    can_be_nan = first.is_floating_point() or first.is_complex()
    return can_be_nan and bool(((first == second) | (first.isnan() & second.isnan())).all())


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for two tensors only if they are the same entries of the same memory."""
    if not has_values(tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
