"""Models that more than one chapter uses."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn


def small_cnn(
    channels: int = 1, classes: int = 10, widths: Sequence[int] = (16, 32, 64)
) -> nn.Sequential:
    """A net that learns small images in seconds on a CPU.

    Each width makes one stage (`conv1`, `bn1`, `relu1`, and so on) that halves the image. The
    last feature maps are pooled to 2x2 and go to a linear layer, `head`.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for stage, width in enumerate(widths, start=1):
        layers[f"conv{stage}"] = nn.Conv2d(channels, width, 3, stride=2, padding=1, bias=False)
        layers[f"bn{stage}"] = nn.BatchNorm2d(width)
        layers[f"relu{stage}"] = nn.ReLU()
        channels = width
    layers["pool"] = nn.AdaptiveAvgPool2d(2)
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(channels * 4, classes)
    return nn.Sequential(layers)


def count_parameters(model: nn.Module) -> int:
    """How many numbers the model learns."""
    return sum(parameter.numel() for parameter in model.parameters())
