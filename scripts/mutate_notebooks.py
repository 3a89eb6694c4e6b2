"""Show that nbval has teeth: each edit in `mutations.toml` must make its notebook fail.

    python scripts/mutate_notebooks.py NOTEBOOK...

The run is lax, so it is a chapter's own checks that must notice, not a changed printout.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import nbformat

MUTATIONS = tomllib.loads(Path(__file__).with_name("mutations.toml").read_text(encoding="utf-8"))


def mutated(path: Path, old: str, new: str) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and old in cell.source]
    if len(cells) != 1:
        raise ValueError(f"{len(cells)} cells of {path} hold {old!r}. Update mutations.toml.")
    cells[0].source = cells[0].source.replace(old, new)
    return notebook


def failed_check(notebook: nbformat.NotebookNode) -> str | None:
    """The first cell that nbval fails, if it is for an `AssertionError` and not a broken edit."""
    with tempfile.TemporaryDirectory() as folder:
        nbformat.write(notebook, Path(folder, "mutant.ipynb"))
        command = ["pytest", "-x", "--nbval-lax", "--nbval-current-env", "--junitxml=result.xml"]
        subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True)
        for case in ElementTree.parse(Path(folder, "result.xml")).iter("testcase"):
            if "AssertionError" in case.findtext("failure", ""):
                return case.get("name")
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    missed = 0
    for path in parser.parse_args().notebooks:
        for kind, (old, new) in MUTATIONS[path.stem].items():
            cell = failed_check(mutated(path, old, new))
            print(f"{path.stem}, {kind}: {f'caught in {cell}' if cell else 'MISSED'}", flush=True)
            missed += cell is None
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
