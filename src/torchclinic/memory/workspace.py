"""The memory that the CPU's kernels take for themselves, which fake tensors do not show.

Each entry was fitted to the profiler's allocation events, and has a test against them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchclinic._core.compat.fake_tensors import CPU_ATTENTION_BACKWARD, TRILINEAR

aten = torch.ops.aten
_PAGE = 4096


def _is_reordered(x: Tensor) -> bool:
    """oneDNN copies a convolution's tensors into a layout of its own, and the results back."""
    return torch.backends.mkldnn.is_available() and x.dtype == torch.float32 and x.is_contiguous()


def _unfolded(x: Tensor, w: Tensor, y: Tensor, transposed: bool) -> int:
    """oneDNN has no float64, so each patch of the image is copied out, for one matrix product."""
    if x.dtype != torch.float64 or (w[0, 0].numel() == 1 and x.shape[2:] == y.shape[2:]):
        return 0
    return (x if transposed else y)[:, 0].numel() * w[0].nbytes


def _convolution(y: Tensor, x: Tensor, w: Tensor, _bias: Any, stride: list[int], *rest: Any) -> int:
    transposed = rest[2]
    if not _is_reordered(x):
        return _unfolded(x, w, y, transposed)
    if transposed:
        return max(x.nbytes + w.nbytes + y.nbytes, 2 * y.nbytes * (max(stride) > 1))
    return max(x.nbytes + w.nbytes, y.nbytes)


def _convolution_backward(_: Any, y: Tensor, x: Tensor, w: Tensor, *rest: Any) -> int:
    transposed, (for_input, for_weight, _) = rest[4], rest[-1]
    if not _is_reordered(x):
        return _made_dense(y) + (_unfolded(x, w, y, False) if for_weight and not transposed else 0)
    if for_weight:
        return _made_dense(y) + max(x.nbytes + y.nbytes, w.nbytes)
    return _made_dense(y) + w.nbytes + y.nbytes + x.nbytes * (not for_input)


def _made_dense(gradient: Tensor) -> int:
    """The gradient of a sum or a mean is one number, expanded, and some kernels write it out."""
    return gradient.nbytes if 0 in gradient.stride() else 0


def _padded(width: int, size: int) -> int:
    """oneDNN pads a row to whole cache lines, and then away from a multiple of 256 entries."""
    line = 64 // size
    width = math.ceil(width / line) * line
    return width + line * (width % 256 == 0)


def _lstm_gates(x: Tensor, recurrent: Tensor) -> int:
    return x[..., 0].numel() * _padded(len(recurrent), x.itemsize) * x.itemsize


def _lstm_with_workspace(x: Tensor, weight: Tensor, recurrent: Tensor, *rest: Any) -> Any:
    """The last result is all that backward needs, many times the output. A fake one is empty."""
    *outputs, workspace = aten.mkldnn_rnn_layer.default(x, weight, recurrent, *rest)
    if torch.is_grad_enabled():
        (steps, rows, features), hidden, size = x.shape, recurrent.shape[1], x.itemsize
        states, widest = 2 * (steps + 1) * rows, max(features, hidden)
        areas = [
            _lstm_gates(x, recurrent),
            steps * rows * _padded(hidden, size) * size,
            *[states * _padded(widest, size) * size] * 2,
            states * _padded(widest, 4) * 4,
            *[states * hidden * 4] * 2,
        ]
        pages = sum(math.ceil(area / _PAGE) for area in areas)
        workspace = torch.empty(pages * _PAGE, dtype=torch.uint8)
    return *outputs, workspace


def _lstm(_: Any, x: Tensor, weight: Tensor, recurrent: Tensor, *__: Any) -> int:
    return weight.nbytes + recurrent.nbytes + _lstm_gates(x, recurrent)


def _lstm_backward(_: Any, x: Tensor, weight: Tensor, recurrent: Tensor, *rest: Any) -> int:
    output, gradient = rest[4], rest[7]
    copied = 0 if gradient is not None and gradient.is_contiguous() else output.nbytes
    return 2 * (weight.nbytes + recurrent.nbytes) + _lstm_gates(x, recurrent) + copied


def _trilinear(_: Any, first: Tensor, weight: Tensor, _second: Any, expand: Any, *__: Any) -> int:
    is_for_input = weight.ndim == 3 and list(expand) == [2, 3]
    return len(first) * weight[0].nbytes if is_for_input else 0


def _in_unreduced_storage(operator: Any, x: Tensor, *rest: Any) -> Tensor:
    """These losses write their mean into the tensor that held each entry's loss, and keep it."""
    result = operator(x, *rest)
    return result if result.ndim else result.new_empty(max(1, x.numel())).as_strided((), ())


def _copies_of_input(count: int) -> Callable[..., int]:
    return lambda _, x, *__, **___: count * x.nbytes


# From (result, *arguments), the most bytes that an operator holds beside its result as it runs.
SCRATCH: dict[Any, Callable[..., int]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.mkldnn_rnn_layer.default: _lstm,
    aten.mkldnn_rnn_layer_backward.default: _lstm_backward,
    aten.binary_cross_entropy_with_logits.default: _copies_of_input(2),
    aten.huber_loss.default: _copies_of_input(1),
    aten.logsumexp.default: _copies_of_input(1),
    aten.mse_loss.default: _copies_of_input(1),
    aten.smooth_l1_loss.default: _copies_of_input(1),
    CPU_ATTENTION_BACKWARD: lambda _, gradient, *__, **___: _made_dense(gradient),
    TRILINEAR: _trilinear,
}
# What to run in place of an operator whose real result is larger than its fake one.
FULL_SIZED: dict[Any, Callable[..., Any]] = {
    aten.mkldnn_rnn_layer.default: _lstm_with_workspace,
    aten.mse_loss.default: partial(_in_unreduced_storage, aten.mse_loss.default),
    aten.smooth_l1_loss.default: partial(_in_unreduced_storage, aten.smooth_l1_loss.default),
}
