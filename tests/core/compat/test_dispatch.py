import subprocess
import sys

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from torchclinic._core.compat import dispatch

aten = torch.ops.aten


def test_a_mode_sees_operators_unless_they_are_unobserved():
    seen = []

    class Mode(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    with Mode():
        torch.ones(1)
        with dispatch.unobserved():
            torch.zeros(1)
    assert seen == [aten.ones.default]


@pytest.mark.parametrize(
    ("operator", "args", "kwargs", "written"),
    [
        (aten.add.Tensor, "ab", {}, ""),
        (aten.view.default, "ab", {}, ""),
        (aten.add_.Tensor, "ab", {}, "a"),
        (aten.add.out, "ab", {"out": "c"}, "c"),
        (aten._foreach_lerp_.Scalar, "abc", {}, "a"),
        (aten.native_batch_norm.default, "abcdefgh", {}, "de"),
        (aten.cudnn_batch_norm.default, "abcdefgh", {}, "de"),
    ],
)
def test_what_an_operator_writes(operator, args, kwargs, written):
    assert dispatch.written_arguments(operator, args, kwargs) == list(written)


def test_views_sparse_tensors_and_wrappers():
    x = torch.ones(2)
    assert dispatch.is_view(x[:1]) and not dispatch.is_view(x)
    twice = torch.sparse_coo_tensor([[0, 0]], x, (1,), check_invariants=True)
    assert [part.tolist() for part in dispatch.sparse_parts(twice)] == [[[0, 0]], [1, 1]]
    assert dispatch.wrapped_tensors(x) is None
    assert dispatch.wrapped_tensors(TwoTensor(x, x + 1))[0] is x


@pytest.mark.slow
def test_the_compiler_is_loaded_by_compile_and_not_before():
    code = (
        "import torch; from torchclinic._core.compat.dispatch import compiler_is_loaded as loaded;"
        "print(loaded()); torch.compile(print, backend='eager'); print(loaded())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"True"]
