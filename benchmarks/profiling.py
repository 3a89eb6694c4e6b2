"""Can `compare` be fooled, and does `merge_traces` grow in proportion to its input?

    python benchmarks/profiling.py [--seconds 2]

`--seconds` is passed to each of the 300 comparisons. The memory figure needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

import torchclinic as tc

MERGE = """
import re, sys, time, torchclinic.profiling as profiling
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, start = peak(), time.perf_counter()
profiling.merge_traces({"a": sys.argv[1], "b": sys.argv[1]}, sys.argv[2])
print(time.perf_counter() - start, peak() - before)
"""


def work(repeats: int) -> Callable[[], None]:
    x = torch.ones(128, 128)

    def function() -> None:
        for _ in range(repeats):
            x @ x

    return function


def verdicts(title: str, repeats: int, seconds: float) -> Counter[str]:
    baseline = work(20)
    candidates = {"a": baseline, "b": baseline if repeats == 20 else work(repeats)}
    found = Counter[str](
        tc.profiling.compare(candidates, seconds=seconds)["b"].verdict for _ in range(100)
    )
    print(f"{title}: {dict(found)}", flush=True)
    return found


def comparisons(seconds: float) -> bool:
    quiet = verdicts("a function against itself", 20, seconds)
    slower = verdicts("against 15% more work", 23, seconds)
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        busy = verdicts("against itself, with a core loaded", 20, seconds)
    finally:
        hog.kill()
        hog.wait()
    false_calls = max(found["faster"] + found["slower"] for found in (quiet, busy))
    return false_calls <= 5 and slower["slower"] >= 90


def merging(folder: Path) -> bool:
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::mul", "pid": 1, "tid": 1, "dur": 1.5}
    costs = []
    for megabytes in (10, 100):
        count = megabytes * 10**6 // 2 // 125
        events = [{**event, "ts": 1e9 + i, "args": {"Ev Idx": 10**6 + i}} for i in range(count)]
        trace = folder / "trace.json"
        trace.write_text(json.dumps({"traceEvents": events}))
        reply = subprocess.check_output([sys.executable, "-c", MERGE, trace, folder / "out.json"])
        seconds, memory = map(float, reply.split())
        size = 2 * trace.stat().st_size / 1e6
        print(f"merging {size:.0f} MB: {seconds:.2f} s, {memory / 1e6:.0f} MB of memory")
        costs.append((seconds, memory))
    time_ratio, memory_ratio = (large / small for small, large in zip(*costs, strict=True))
    print(f"ten times the input: {time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory")
    return max(time_ratio, memory_ratio) < 15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        met = [merging(Path(folder)), comparisons(seconds)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
