"""How right and how cheap are the memory tools? All on the CPU.

python benchmarks/memory.py
"""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torchvision.models import resnet18

import torchclinic as tc

LARGE = """
import time, torch, torchclinic as tc
with torch.device("meta"):
    layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 20)
built = time.perf_counter()
peak = tc.memory.predict_peak(model, (8, 512, 2048), optimizer="adam").peak
print(sum(p.numel() for p in model.parameters()), peak, time.perf_counter() - built)
print(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1])
"""


def partly_frozen() -> nn.Module:
    model = resnet18(num_classes=10).requires_grad_(False)
    model.layer4.requires_grad_()
    model.fc.requires_grad_()
    return model


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(2048, 10))


def encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(64 * 256, 10))


MODELS = {
    "MLP": (mlp, (256, 784)),
    "ResNet-18": (lambda: resnet18(num_classes=10), (16, 3, 128, 128)),
    "partly frozen": (partly_frozen, (16, 3, 128, 128)),
    "transformer": (encoder, (16, 64, 256)),
}
OPTIMIZERS = {"SGD": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9), "Adam": torch.optim.Adam}


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> None:
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    optimizer.step()


def profiled_peak(build: Callable, shape: tuple[int, ...], make_optimizer: Callable) -> int:
    """The running sum of every allocation and release, from building the model to step two."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        model, x, y = build(), torch.randn(shape), torch.zeros(shape[0], dtype=torch.long)
        optimizer = make_optimizer(model.parameters())
        for _ in range(2):
            step(model, optimizer, x, y)
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def tracking_cost() -> float:
    model, x, y = resnet18(), torch.randn(8, 3, 224, 224), torch.zeros(8, dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def tracked() -> None:
        with tc.memory.track():
            step(model, optimizer, x, y)

    candidates = {"plain": lambda: step(model, optimizer, x, y), "tracked": tracked}
    return 1 / tc.profiling.compare(candidates, seconds=20)["tracked"].speedup


def main() -> int:
    os.environ["KINETO_LOG_LEVEL"] = "6"
    errors = []
    for (name, (build, shape)), (kind, make) in itertools.product(
        MODELS.items(), OPTIMIZERS.items()
    ):
        real = profiled_peak(build, shape, make)
        predicted = tc.memory.predict_peak(build(), shape, optimizer=make, loss=cross_entropy).peak
        errors.append(predicted / real - 1)
        print(f"{name:<14}{kind:<5} real {real / 2**20:6.1f} MiB, predicted {errors[-1]:+.1%}")
    count, peak, seconds, kib = map(
        float, subprocess.check_output([sys.executable, "-c", LARGE]).split()
    )
    print(
        f"{count / 1e9:.2f} billion parameters: {peak / 2**30:.1f} GiB predicted in {seconds:.1f} "
        f"s, in a process of {kib * 1024 / 1e9:.2f} GB; 10 s and 1 GB allowed"
    )
    cost = tracking_cost()
    print(f"Tracking a ResNet-18 step at 8x3x224x224 costs {cost:.2f}x; 1.25x allowed")
    met = max(map(abs, errors)) <= 0.05 and seconds < 10 and kib * 1024 < 1e9 and cost <= 1.25
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
