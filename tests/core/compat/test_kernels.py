import pytest
import torch

from torchclinic._core.compat import kernels


def test_the_cpu_has_fused_adam_and_a_device_without_kernels_does_not():
    assert kernels.has_fused_adam("cpu") and not kernels.has_fused_adam("xla")


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_adam_takes_the_optimizers_steps(kind):
    theirs = torch.randn(2, 3, requires_grad=True)
    ours, mean, square, steps = theirs.detach().clone(), *torch.zeros(2, 2, 3), torch.zeros(2)
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.3, "eps": 1e-3}
    optimizer, decoupled = kind([theirs], **settings), kind is torch.optim.AdamW
    for gradient in torch.randn(3, 2, 3):
        theirs.grad = gradient.clone()
        optimizer.step()
        kernels.fused_adam(
            [ours], [gradient], [mean], [square], [steps], decoupled=decoupled, **settings
        )
    torch.testing.assert_close(ours, theirs.detach())
    assert steps.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_backward_kernels_agree_with_autograd(name):
    x, gradient = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 4)
    output = getattr(x, name)(1)
    found = getattr(kernels, f"{name}_backward")(gradient, output.detach())
    torch.testing.assert_close(found, torch.autograd.grad(output, x, gradient)[0])
