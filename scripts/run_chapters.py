"""Run chapters' code cells without Jupyter, each chapter in a new process and a scratch folder.

python scripts/run_chapters.py [--standin] [--seconds LIMIT] [--json FILE] [CHAPTER...]

A cell that needs a missing package or a notebook's kernel is skipped, and so is a cell that then
lacks a name. Outputs are not compared: the chapters' asserts are the test.
"""

import argparse
import ast
import importlib.util
import json
import linecache
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
NEEDS_A_KERNEL = re.compile(r"^\s*[%!]\w|run_failing_cell|display_id=", re.MULTILINE)
STATUSES = ("passed", "skipped", "failed")


def code_cells(notebook: Path) -> list[str]:
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def run_cell(name: str, source: str, names: dict[str, Any], lost: dict[str, str]) -> dict[str, str]:
    """`lost` says, for each name that a skipped cell should have set, what was missing."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    tree = ast.parse(re.sub(r"(?m)^(\s*)[%!]\w", r"\1pass  #", source))
    missing = "a notebook's kernel" if NEEDS_A_KERNEL.search(source) else None
    if missing:
        forget(tree, missing, names, lost)
    for statement in [] if missing else tree.body:
        try:
            if statement is tree.body[-1] and isinstance(statement, ast.Expr):
                print(repr(eval(compile(ast.Expression(statement.value), name, "eval"), names)))
            else:
                exec(compile(ast.Module([statement], []), name, "exec"), names)
        except Exception as error:
            if (needed := what_is_missing(error, lost)) is None:
                return {"status": "failed", "error": traceback.format_exc()}
            missing = missing or needed
            # The rest of a cell may do without one of its imports.
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            forget(statement if is_import else tree, needed, names, lost)
            if not is_import:
                break
    return {"status": "skipped", "reason": f"needs {missing}"} if missing else {"status": "passed"}


def what_is_missing(error: Exception, lost: dict[str, str]) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        return None if importlib.util.find_spec(package) else package
    return lost.get(error.name) if isinstance(error, NameError) else None


def forget(node: ast.AST, missing: str, names: dict[str, Any], lost: dict[str, str]) -> None:
    """Unset what `node` assigns, so that no later cell passes or fails on a stale value."""
    name = None
    if isinstance(node, ast.alias):
        name = node.asname or node.name.partition(".")[0]
        name = None if name in names else name  # an import does not go stale
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        name = node.id
    elif isinstance(node, ast.FunctionDef | ast.ClassDef):
        name = node.name
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            forget(child, missing, names, lost)
    if name:
        names.pop(name, None)
        lost[name] = missing


def run_here(notebook: Path) -> None:
    """Each result is written at once, so that a crash or the time limit loses none."""
    # A module, as in a kernel: pickle and torch look names up in `__main__`.
    main = sys.modules["__main__"] = ModuleType("__main__")
    lost: dict[str, str] = {}
    device = None
    with open("results.jsonl", "w", buffering=1) as results:
        for number, source in enumerate(code_cells(notebook), start=1):
            start = time.perf_counter()
            result = run_cell(f"<cell {number}>", source, vars(main), lost)
            seconds = round(time.perf_counter() - start, 1)
            # Not read from `device`, which one chapter sets only inside a function.
            if "current_accelerator(" in source and "torch" in sys.modules:
                device = sys.modules["torch"].accelerator.current_accelerator(check_available=True)
            line = {"cell": number, **result, "seconds": seconds, "device": str(device or "cpu")}
            print(json.dumps(line), file=results)


def with_standin(folder: Path) -> list[Path]:
    """torch loads a device that a package declares, so trials and other children get it too."""
    (folder / "standin_device-0.dist-info").mkdir()
    (folder / "standin_device-0.dist-info/METADATA").write_text(
        "Name: standin-device\nVersion: 0\n"
    )
    entry_points = "[torch.backends]\nstandin = standin_device:load\n"
    (folder / "standin_device-0.dist-info/entry_points.txt").write_text(entry_points)
    loader = "import standin\n\n\ndef load():\n    standin.install(float64=False)\n"
    (folder / "standin_device.py").write_text(loader)
    return [folder, ROOT / "tests/standin"]


def run_chapter(notebook: Path, *, standin: bool, limit: float) -> dict[str, Any]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        paths = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        paths += with_standin(folder) if standin else []
        settings = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        command = [sys.executable, Path(__file__).resolve(), "--here", notebook.resolve()]
        (folder / "results.jsonl").touch()
        with (folder / "log").open("wb") as log:
            child = subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)
        try:
            ending = f"The process ended with status {child.wait(limit)}."
        except subprocess.TimeoutExpired:
            ending = f"The time limit of {limit:g} s ran out."
            stop(child)
        cells = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
        tail = (folder / "log").read_text(errors="replace")[-2000:]

    device = [cell.pop("device") for cell in cells][-1] if cells else None
    unfinished = range(len(cells) + 1, len(code_cells(notebook)) + 1)
    cells += [{"cell": n, "status": "failed", "error": f"{tail}\n{ending}"} for n in unfinished[:1]]
    cells += [{"cell": n, "status": "skipped", "reason": "not reached"} for n in unfinished[1:]]
    counts = {status: sum(cell["status"] == status for cell in cells) for status in STATUSES}
    seconds = round(time.perf_counter() - start, 1)
    return {"device": device, "seconds": seconds, **counts, "cells": cells}


def stop(child: subprocess.Popen) -> None:
    """Ctrl-C first, so that the chapter ends the processes that it started."""
    child.send_signal(signal.SIGTERM if os.name == "nt" else signal.SIGINT)
    try:
        child.wait(10)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def show(name: str, result: dict[str, Any]) -> None:
    counts = ", ".join(f"{result[status]} {status}" for status in STATUSES)
    lines = [f"{name} on {result['device']}: {counts}, in {result['seconds']:.0f} s"]
    reasons = Counter(cell["reason"] for cell in result["cells"] if "reason" in cell)
    lines += [f"  {count} skipped: {reason}" for reason, count in reasons.items()]
    lines += [f"  cell {c['cell']} failed:\n{c['error']}" for c in result["cells"] if "error" in c]
    print("\n".join(lines), flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chapters", nargs="*", help="numbers such as 03, or paths; by default, all")
    parser.add_argument("--standin", action="store_true", help="on the stand-in without float64")
    parser.add_argument("--seconds", type=float, default=900, help="the limit for each chapter")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every cell's result here")
    parser.add_argument("--here", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.here:
        run_here(options.here)
        return 0
    known = {path.name[:2]: path for path in sorted(ROOT.glob("notebooks/[0-9][0-9]_*.ipynb"))}
    notebooks = [known.get(given.zfill(2), Path(given)) for given in options.chapters or known]
    for notebook in notebooks:
        if not notebook.is_file():
            parser.error(f"{notebook} is not a notebook, nor one of {', '.join(known)}")
    results = {}
    for notebook in notebooks:
        result = run_chapter(notebook, standin=options.standin, limit=options.seconds)
        results[notebook.stem] = result
        show(notebook.stem, result)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(any(result["failed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
