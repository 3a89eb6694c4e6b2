"""The engine mlp against the engine vmap, on any device. `make gpu-check` runs this.

python benchmarks/ensemble_engines.py [--device cuda] [--members 100] [--json FILE]
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import torch
from ensemble_tasks import TASKS
from ensemble_timing import fit, race, ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--members", type=int, default=100)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, figures = parser.parse_args(), {}
    for name in ("96-40-5", "residual", "embeddings", "highway"):
        task = TASKS[name]
        members = [task.make().to(options.device) for _ in range(options.members)]
        data = [tensor.to(options.device) for tensor in task.data()]
        engines = {e: fit(members, *data, 8, engine=e, **task.options) for e in ("mlp", "vmap")}
        times = {engine: each[1:] for engine, each in race(engines, 4).items()}  # less a warm-up
        figures[name] = {
            "ms an epoch": round(statistics.median(times["mlp"]) * 1e3, 1),
            "over vmap": round(ratio(times, "vmap", "mlp"), 2),
        }
        print(name, figures[name], flush=True)
        if options.json:
            options.json.write_text(json.dumps({"members": options.members, **figures}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
