"""Everything that needs an accelerator, with no network and within eight minutes.

python scripts/gpu_check.py [--report FILE] [--standin]

It needs torch, torchvision, pytest, pytest-xdist and Hypothesis. What needs another package that is
missing is listed as skipped. The wheels that `make gpu-wheels` puts in build/gpu-wheels are used
without being installed.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL, SECONDS_FOR_FIGURES, SECONDS_FOR_BREAKDOWN = 450, 120, 60
SECONDS_FOR_ENSEMBLES = 60
# 08 uses no device, and 12 uses none unless there are two.
CHAPTERS = ("04", "09", "11", "06", "03", "10", "01", "02", "05", "07", "00")

Result = dict[str, Any]


class Runner:
    def __init__(self, folder: Path) -> None:
        self.folder, self.deadline = folder, time.monotonic() + SECONDS_IN_ALL
        wheels = sorted(ROOT.glob("build/gpu-wheels/*.whl"))
        paths = [ROOT / "src", *wheels, *filter(None, [os.environ.get("PYTHONPATH")])]
        self.settings = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        self.settings |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def python(self, name: str, *arguments: object, limit: float = SECONDS_IN_ALL) -> Result:
        start, log = time.monotonic(), self.folder / f"{name}.log"
        with log.open("wb") as output:
            command = [sys.executable, *map(str, arguments)]
            options = {"cwd": ROOT, "env": self.settings, "stdout": output, "stderr": output}
            child = subprocess.Popen(command, start_new_session=True, **options)
        try:
            status = "failed" if child.wait(min(limit, self.seconds_left())) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            os.killpg(child.pid, signal.SIGINT)  # so that it writes what it has
            with suppress(subprocess.TimeoutExpired):
                child.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        result: Result = {"status": status, "seconds": round(time.monotonic() - start)}
        print(f"{name}: {status}, in {result['seconds']} s", flush=True)
        if status != "passed":
            result["log"] = log.read_text(errors="replace")[-20_000:]
            print(result["log"][-1500:], flush=True)
        return result

    def script(self, name: str, *arguments: object, limit: float = SECONDS_IN_ALL) -> Result:
        file = self.folder / f"{name}.json"
        result = self.python(name, *arguments, "--json", file, limit=limit)
        return result | (json.loads(file.read_text()) if file.exists() else {})

    def tests(self, name: str, *arguments: object) -> Result:
        file = self.folder / f"{name}.xml"
        options = "-q", "--tb=short", "-p", "no:cacheprovider", "--junitxml", file
        result = self.python(name, "-m", "pytest", *options, *arguments)
        cases = list(ElementTree.parse(file).iter("testcase")) if file.exists() else []
        skips = [skip.get("message") for case in cases for skip in case.iter("skipped")]
        failed = {
            f"{case.get('classname')}::{case.get('name')}": fault.get("message", "")[:500]
            for case in cases
            for fault in case
            if fault.tag in ("failure", "error")
        }
        passed = len(cases) - len(skips) - len(failed)
        return result | {"passed": passed, "failed": failed, "skipped": Counter(skips)}

    def chapter(self, number: str, *flags: str) -> Result:
        limit = max(1, self.seconds_left() - 15)  # its own limit, so that it can still report
        script = "scripts/run_chapters.py"
        return self.script(f"chapter {number}", script, number, "--seconds", limit, *flags)


def skipped_in(result: Any) -> Counter[str]:
    """Why tests, cells and figures were skipped, anywhere in the report."""
    if isinstance(result, Counter):
        return result
    if isinstance(result, dict) and result.get("status") == "skipped":
        return Counter([result["reason"]])
    parts = result.values() if isinstance(result, dict) else result
    return sum(map(skipped_in, parts), Counter()) if isinstance(result, dict | list) else Counter()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument("--standin", action="store_true", help="try the command with no GPU")
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None and not options.standin:
        sys.exit("torch finds no accelerator here. `make standin` runs the suite on a stand-in.")
    name = "the stand-in (simulated)" if options.standin else str(device)
    if name == "cuda":
        name = torch.cuda.get_device_name()
    options.report.parent.mkdir(parents=True, exist_ok=True)

    start, cores = time.monotonic(), os.cpu_count() or 1
    suite = ["--device", "standin-no-float64" if options.standin else "accelerator"]
    suite += ["-n", str(max(1, min(8, cores // 2)))] if importlib.util.find_spec("xdist") else []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(2, cores // 2)) as pool:
        runner = Runner(Path(folder))
        # Alone, since the driver's figures count every process on the GPU.
        parts = {
            "figures": runner.script("figures", "benchmarks/gpu.py", limit=SECONDS_FOR_FIGURES)
        }
        cost = ["benchmarks/breakdown_cost.py", "--seconds", 1, "--rounds", 1]
        cost += ["--memory-steps", 2000]
        cost += ["Tiny MLP"] if options.standin else ["ResNet-18", "--device", str(device)]
        parts["breakdown"] = runner.script("breakdown", *cost, limit=SECONDS_FOR_BREAKDOWN)
        engines = ["benchmarks/ensemble_engines.py"]
        engines += ["--members", 4] if options.standin else ["--device", str(device)]
        parts["ensembles"] = runner.script("ensembles", *engines, limit=SECONDS_FOR_ENSEMBLES)
        jobs = {
            "conformance": pool.submit(runner.tests, "conformance", *suite),
            "GPU tests": pool.submit(runner.tests, "GPU tests", "tests/gpu"),
        }
        flags = ["--standin"] if options.standin else []
        jobs |= {f"chapter {n}": pool.submit(runner.chapter, n, *flags) for n in CHAPTERS}
        parts |= {key: job.result() for key, job in jobs.items()}

    ok, skipped = all(part["status"] == "passed" for part in parts.values()), skipped_in(parts)
    summary = {"device": name, "torch": torch.__version__, "ok": ok, "skipped": skipped}
    summary["seconds"] = round(time.monotonic() - start)
    options.report.write_text(json.dumps(summary | parts, indent=1) + "\n")
    print(json.dumps(summary, indent=1), f"The figures are in {options.report}.", sep="\n")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
