"""What `tc.checkpoints` costs, against plain torch and as files grow.

    python benchmarks/checkpoints.py

It writes up to 2 GB to a temporary folder. The memory figure needs Linux.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet50

import torchclinic as tc

# The process's own high-water mark: `ru_maxrss` would start from its parent's.
INSPECT = """
import re, sys, torchclinic.checkpoints as checkpoints
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
checkpoints.inspect(sys.argv[1])
print(peak() - before)
"""


def against_plain_torch(path: Path) -> bool:
    model = resnet50()
    torch.save(model.state_dict(), path)
    candidates = {
        "load": partial(tc.checkpoints.load, model, path),
        "plain": lambda: model.load_state_dict(torch.load(path)),
    }
    ratio = tc.profiling.compare(candidates, seconds=10)["plain"]
    interval = "{:.2f} to {:.2f}".format(*ratio.interval)
    print(f"ResNet-50: load takes {ratio.speedup:.2f}x plain torch's time ({interval}); limit 1.5x")
    return ratio.speedup <= 1.5


def memory_of_inspect(path: Path) -> bool:
    state, within = {f"layer{i}.weight": torch.ones(2500, 1000) for i in range(200)}, True
    for name, write in {"zip": torch.save, "safetensors": save_file}.items():
        write(state, path)
        added = int(subprocess.check_output([sys.executable, "-c", INSPECT, path]))
        size = path.stat().st_size / 1e9
        print(f"inspect, {size:.1f} GB of {name}: adds {added / 1e6:.0f} MB; limit 200 MB")
        within &= added < 200e6
        path.unlink()
    return within


def growth_with_keys(folder: Path) -> bool:
    loads = {}
    for blocks in (10, 1):
        model = nn.Sequential(
            *(nn.Sequential(*(nn.Linear(2, 2) for _ in range(10))) for _ in range(50 * blocks))
        )
        path = folder / f"{blocks}.pt"
        torch.save(nn.DataParallel(model).state_dict(), path)
        loads[blocks] = partial(tc.checkpoints.load, model, path)
    ratio = tc.profiling.compare({"many": loads[10], "few": loads[1]}, warmup=1)["few"].speedup
    print(f"10,000 keys against 1,000: {ratio:.1f}x the time; about 10x wanted")
    return ratio < 15


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "checkpoint")
        met = [against_plain_torch(path), memory_of_inspect(path), growth_with_keys(Path(name))]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
