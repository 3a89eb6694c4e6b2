"""Run chapter 09 under several seeds, and report its student, its teacher and both controls.

python benchmarks/capstone.py [--seeds 3]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "09_capstone.ipynb"


def run(seed: int) -> dict[str, list[float]]:
    """Each model's speed-up and test accuracy, as the chapter itself measures them."""
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("import json; print(json.dumps(outcome))"))
    os.environ["TORCHCLINIC_SEED"] = str(seed)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()
    return json.loads(notebook.cells[-1].outputs[0].text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    runs = [run(seed) for seed in range(parser.parse_args().seeds)]
    for name in runs[0]:
        print(f"{name:<22}", *(f"{r[name][0]:5.2f}x {r[name][1]:.2%}" for r in runs), sep="   ")
    gain = statistics.median(r["student"][0] for r in runs)
    lost = statistics.median(100 * (r["teacher"][1] - r["student"][1]) for r in runs)
    print(f"The student, medians: {gain:.2f}x, {lost:.2f} points lost; 4x within 1 wanted")
    return 0 if gain >= 4 and lost <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
