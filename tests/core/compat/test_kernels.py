import pytest
import torch

from torchclinic._core.compat import kernels


def test_the_cpu_has_fused_adam_and_a_device_without_kernels_does_not():
    assert kernels.has_fused_adam("cpu") and not kernels.has_fused_adam("xla")


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_adam_takes_the_optimizers_steps(kind):
    theirs = torch.randn(2, 3, requires_grad=True)
    ours, mean, square, steps = theirs.detach().clone(), *torch.zeros(2, 2, 3), torch.zeros(2)
    rates, settings = {"lr": 0.1, "weight_decay": 0.3}, {"betas": (0.8, 0.9), "eps": 1e-3}
    optimizer, decoupled = kind([theirs], **rates, **settings), kind is torch.optim.AdamW
    theirs.grad = torch.empty(2, 3)
    step = kernels.fused_adam(
        [ours], [theirs.grad], [mean], [square], [steps], decoupled=decoupled, **settings
    )
    for gradient in torch.randn(3, 2, 3):
        theirs.grad.copy_(gradient)
        optimizer.step()
        step(**rates)
    torch.testing.assert_close(ours, theirs.detach())
    assert steps.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_backward_kernels_agree_with_autograd(name):
    x, gradient = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 4)
    output = getattr(x, name)(1)
    getattr(kernels, f"{name}_backward")(gradient, output.detach(), found := torch.empty(2, 3, 4))
    torch.testing.assert_close(found, torch.autograd.grad(output, x, gradient)[0])


def test_copy_all_fills_each_target():
    targets, sources = [torch.zeros(2), torch.zeros(3).long()], [torch.ones(2), torch.arange(3)]
    kernels.copy_all(targets, sources)
    torch.testing.assert_close(targets, sources)
