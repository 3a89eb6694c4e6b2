"""Run notebooks in a fresh kernel and save their outputs. A notebook that fails is left as it was.

python scripts/execute_notebooks.py NOTEBOOK...
"""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

# Whatever else an editor adds would show up as noise in every diff.
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}


def run(path: Path) -> nbformat.NotebookNode:
    """The notebook at `path` with fresh outputs, run from its own folder."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        kernel_name="python3",
        timeout=900,
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": str(path.parent)}},
    ).execute()
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")
        cell.metadata = nbformat.from_dict({"tags": tags} if tags else {})
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    for path in parser.parse_args().notebooks:
        nbformat.write(run(path), path)
        print(f"saved {path}")


if __name__ == "__main__":
    main()
