"""The figures that only an NVIDIA GPU can give. `make gpu-check` runs this.

python benchmarks/gpu.py [--json FILE]
"""

import argparse
import gc
import importlib.util
import itertools
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from memory import MODELS, OPTIMIZERS, mlp, step
from torch.nn.functional import cross_entropy

import torchclinic as tc

MIB, ROOM = 2**20, 2**31


def predictions() -> dict[str, Any]:
    """`predict_peak` against the allocator's own peak, over two steps."""
    found = {}
    for (name, (build, shape)), (kind, make) in itertools.product(
        MODELS.items(), OPTIMIZERS.items()
    ):
        for _ in range(2):  # the libraries take their lasting workspaces the first time
            model = optimizer = x = y = None
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            model, x = build().cuda(), torch.randn(shape, device="cuda")
            y, optimizer = x.new_zeros(len(x), dtype=torch.long), make(model.parameters())
            for _ in range(2):
                step(model, optimizer, x, y)
            real = torch.cuda.max_memory_allocated() - before
        predicted = tc.memory.predict_peak(model, shape, optimizer=make, loss=cross_entropy).peak
        found[f"{name}, {kind}"] = {
            "allocator MiB": round(real / MIB, 1),
            "predicted MiB": round(predicted / MIB, 1),
            "error": f"{predicted / real - 1:+.1%}",
        }
    return found


def out_of_memory() -> dict[str, Any]:
    """A real leak fills 2 GiB of the GPU, with GPUtil's readings before, at and after the error."""
    if importlib.util.find_spec("GPUtil") is None:
        return {"status": "skipped", "reason": "needs GPUtil"}
    import GPUtil

    uuid = str(torch.cuda.get_device_properties(0).uuid)
    model, x, kept = mlp().cuda(), torch.randn(4096, 784, device="cuda"), []

    def used() -> float:
        return next(gpu.memoryUsed for gpu in GPUtil.getGPUs() if uuid in gpu.uuid)

    def leak() -> None:
        kept.append(model(x).sum())

    holder = tc.memory.find_leak(leak, model=model).findings[0].names
    kept.clear()
    torch.cuda.empty_cache()
    readings, code = {"before": used()}, None
    torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(1000):
            leak()
    except torch.OutOfMemoryError as error:
        code = tc.errors.explain(error).findings[0].code
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    readings["at the error"], steps = used(), len(kept)
    kept.clear()
    tc.memory.release()
    readings["released"] = used()
    found = {"GPUtil MiB": readings, "steps": steps, "explained as": code, "holder": holder}
    rise, fall = (readings["at the error"] - readings[key] for key in ("before", "released"))
    assert (code, holder) == ("out-of-memory", ("kept",)), found
    assert min(rise, fall) > ROOM / MIB / 2, found
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, figures = parser.parse_args(), {}
    for name, measure in {"predict_peak": predictions, "out of memory": out_of_memory}.items():
        figures[name] = {"status": "skipped", "reason": "needs CUDA"}
        try:
            if torch.cuda.is_available():
                figures[name] = measure()
        except Exception:  # the other figure is still worth having
            figures[name] = {"status": "failed", "error": traceback.format_exc()}
    print(text := json.dumps(figures, indent=1))
    if options.json:
        options.json.write_text(text)
    return int(any(found.get("status") == "failed" for found in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
