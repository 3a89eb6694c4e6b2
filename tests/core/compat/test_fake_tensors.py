import pytest
import torch
from torch import nn

from torchclinic._core.compat import fake_tensors
from torchclinic._core.compat.dispatch import TorchDispatchMode


def test_fakes_take_no_memory_mix_with_real_tensors_and_fail_quietly(caplog):
    real = torch.ones(1)
    with fake_tensors.faking():
        huge = torch.empty(2**40) + real
        with pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
    assert fake_tensors.is_fake(huge) and not fake_tensors.is_fake(real)
    assert huge.untyped_storage().nbytes() == 2**42 and not caplog.records


def test_the_named_operators_are_the_ones_that_run():
    seen = set()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1, 1, 2, 4, requires_grad=True)
    with Mode():
        nn.Bilinear(4, 4, 1)(x, x)
        nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
    assert {fake_tensors.TRILINEAR, fake_tensors.CPU_ATTENTION_BACKWARD} <= seen


@pytest.mark.parametrize(("name", "answer"), [("cpu", False), ("cuda", True)])
def test_where_optimizers_default_to_foreach(name, answer):
    assert fake_tensors.defaults_to_foreach(torch.device(name)) == answer
