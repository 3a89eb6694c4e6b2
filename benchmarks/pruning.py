"""Does `tc.pruning.shrink` pay? Speed on ResNet-18, and speed with accuracy on chapter 03's model.

python benchmarks/pruning.py
"""

import copy
import statistics
import sys

import torch
from torch import nn
from torchvision.models import resnet18

import torchclinic as tc
from torchclinic import course

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
# As in chapter 03's "On your own model".
WIDTHS, RATIO, FIRST_EPOCHS, LATER_EPOCHS = (48, 96, 192), 0.6, 3, 3


@torch.no_grad()
def speedup(dense: nn.Module, small: nn.Module, x: torch.Tensor, seconds: float) -> float:
    dense, small = dense.eval(), small.eval()
    candidates = {"dense": lambda: dense(x), "small": lambda: small(x)}
    return tc.profiling.compare(candidates, seconds=seconds)["small"].speedup


def fit(model: nn.Module, data: course.Images, epochs: int) -> nn.Module:
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, epochs - 1)
    course.train(model, optimizer, data.train, epochs=epochs, scheduler=scheduler)
    return model.to(memory_format=torch.contiguous_format)


def trained_model(data: course.Images, seed: int) -> tuple[float, float]:
    """The speed-up, and the points lost against a dense model with as many epochs."""
    torch.manual_seed(seed)
    trained = fit(course.small_cnn(widths=WIDTHS).to(DEVICE), data, FIRST_EPOCHS)
    small = fit(tc.pruning.shrink(trained, data.train.x[:1], RATIO)[0], data, LATER_EPOCHS)
    dense = fit(copy.deepcopy(trained), data, LATER_EPOCHS)
    before, after = (100 * course.accuracy(model, data.test) for model in (dense, small))
    gain = speedup(dense, small, data.test.x[:256], seconds=3)
    print(f"  seed {seed}: {gain:.2f}x; test accuracy {before:.1f}% dense, {after:.1f}% pruned")
    return gain, before - after


def main() -> int:
    dense, x = resnet18().to(DEVICE), torch.randn(8, 3, 224, 224, device=DEVICE)
    halved = speedup(dense, tc.pruning.shrink(dense, x[:1], 0.5)[0], x, seconds=15)
    print(f"ResNet-18 at 8x3x224x224 with half its channels: {halved:.2f}x; 3x wanted")
    data = course.images().to(DEVICE)
    runs = [trained_model(data, seed) for seed in range(3)]
    gain, lost = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"Chapter 03's model, medians: {gain:.2f}x, {lost:.2f} points lost; 3x within 1 wanted")
    return 0 if halved >= 3 and gain >= 3 and lost <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
