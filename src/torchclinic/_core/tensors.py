"""Exact comparisons of tensors, and the memory behind them."""

from collections.abc import Hashable

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from torchclinic._core.compat.dispatch import sparse_parts, wrapped_tensors
from torchclinic._core.containers import walk


def has_values(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and not tensor.is_meta


def untransformed(tensor: Tensor) -> Tensor:
    """A tensor made inside `vmap` or `torch.func.grad` has no memory: the one it wraps does."""
    return torch.func.debug_unwrap(tensor)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold its values: itself, or those inside a sparse or sharded one."""
    tensor = untransformed(tensor)
    if (inner := wrapped_tensors(tensor)) is not None:
        return [part for each in inner if isinstance(each, Tensor) for part in dense_parts(each)]
    if tensor.layout == torch.sparse_coo:
        return sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    is_real = (
        tensor.layout == torch.strided and not is_lazy(tensor) and tensor.device.type != "meta"
    )
    return [tensor] if is_real else []


def storages_in(value: object) -> dict[int, UntypedStorage]:
    """Every storage behind the tensors in `value`, by its `id`."""
    found = {}
    for held in walk(value):
        if isinstance(held, Tensor):
            for part in dense_parts(held):
                storage = part.untyped_storage()
                found[id(storage)] = storage
        elif isinstance(held, UntypedStorage):
            found[id(held)] = held
    return found


def host_copy(tensor: Tensor) -> Tensor:
    """Its values as they are now, on the CPU. Of a sharded tensor, this process's share."""
    tensor = tensor.detach()
    if wrapped_tensors(tensor) is not None and len(inner := dense_parts(tensor)) == 1:
        (tensor,) = inner
    return tensor.to("cpu", copy=True)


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
    if not has_values(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    if wrapped_tensors(tensor) is not None or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
