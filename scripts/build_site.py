"""Build the web edition, offline, from the notebooks' saved outputs and the manual.

python scripts/build_site.py [FOLDER]    # build/site by default
"""

import inspect
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from myst_parser.mdit_to_docutils.base import default_slugify
from sphinx.cmd.build import build_main

import torchclinic as tc
from torchclinic.course import exercises

ROOT = Path(__file__).parents[1]
CREDITS = "src/torchclinic/course/data/files/README.md"
TOPICS = ("optim", "checkpoints", "pruning", "profiling", "memory", "errors", "ensemble", "tuning")
CONFIGURATION = """
project = html_title = "Torch Clinic"
author = "The Torch Clinic authors"
extensions = ["myst_nb", "sphinx.ext.autodoc", "site_mathml"]
html_theme = "sphinx_book_theme"
html_theme_options = {"use_download_button": False, "navbar_persistent": []}
html_show_copyright = False
nb_execution_mode = "off"
nb_merge_streams = True
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
# scikit-learn writes these methods, with links that only its own site has.
autodoc_default_options = {
    "exclude-members": "set_fit_request,set_predict_request,set_score_request"
}
myst_enable_extensions = ["dollarmath"]
html_math_renderer = "mathml"
"""


def with_site_anchors(text: str) -> str:
    """Jupyter keeps a heading's capitals and punctuation in its anchor, and MyST does not."""
    link = r"(\]\((?:[\w./]+\.ipynb)?#)([^)]+)\)"
    return re.sub(link, lambda m: f"{m[1]}{default_slugify(m[2].replace('-', ' '))})", text)


def tags(cell: nbformat.NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])


def for_the_web(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, 4)
    notebook.cells = [c for c in notebook.cells if "setup" not in tags(c)]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = with_site_anchors(cell.source)
        elif "proof" in tags(cell):
            cell.source = cell.source.partition("\n")[2]
            cell.metadata["tags"] = ["hide-input"]
            cell.metadata["mystnb"] = {"code_prompt_show": "Proof", "code_prompt_hide": "Proof"}
        elif "diagram" in tags(cell):
            cell.metadata["tags"] = ["remove-input"]
        images = [out.get("metadata", {}).get("image/png", {}) for out in cell.get("outputs", ())]
        if alt := " ".join(image["alt"] for image in images if "alt" in image):
            cell.metadata["mystnb"] = {"image": {"alt": alt}}
    return notebook


def prose(notebook: nbformat.NotebookNode) -> str:
    return "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")


def beliefs(chapters: dict[str, nbformat.NotebookNode]) -> str:
    lines = ["# Beliefs and verdicts\n", "| Chapter | Belief | Verdict |", "|---|---|---|"]
    pair = r"(?ms)^### (Belief: (.*?))$.*?<b>Verdict</b></summary>\s+\*\*(.*?)\*\*"
    for name, notebook in chapters.items():
        for heading, belief, verdict in re.findall(pair, prose(notebook)):
            link = f"[{belief}](notebooks/{name}#{default_slugify(heading)})"
            lines.append(f"| {name[:2]} | {link} | {' '.join(verdict.split())} |")
    return "\n".join(lines)


def page_from(first: nbformat.NotebookNode, heading: str, title: str, end: str) -> str:
    """A part of chapter 00 as a page of its own."""
    text = prose(first).partition(f"\n## {heading}\n")[2].partition(end)[0]
    return f"# {title}\n" + re.sub(r"\]\((\d\d_)", r"](notebooks/\1", text)


def reference() -> str:
    def title(text: str, line: str) -> str:
        return f"{text}\n{line * len(text)}\n"

    parts = [title("API reference", "=")]
    for module in (tc, *(getattr(tc, topic) for topic in TOPICS), tc.course):
        parts.append(title(module.__name__, "-"))
        for name in (*module.__all__, *getattr(module, "ON_FIRST_USE", ())):
            if inspect.isclass(value := getattr(module, name)):
                parts.append(f".. autoclass:: {module.__name__}.{name}\n   :members:\n")
            elif callable(value):
                parts.append(f".. autofunction:: {module.__name__}.{name}\n")
    return "\n".join(parts)


def contents(caption: str, *pages: str) -> str:
    entries = "\n".join(pages)
    return f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{entries}\n```\n"


def write_sources(folder: Path) -> None:
    chapters = {p.name: for_the_web(p) for p in sorted((ROOT / "notebooks").glob("[0-9]*.ipynb"))}
    first = next(iter(chapters.values()))
    shutil.copytree(ROOT / "docs", folder / "docs")
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace(CREDITS, "credits.md")
    pages = {f"notebooks/{name}": nbformat.writes(notebook) for name, notebook in chapters.items()}
    pages |= {
        "conf.py": CONFIGURATION,
        "index.md": readme
        + contents("Workbook", "notebooks/*")
        + contents("Look it up", "symptoms", "beliefs", "glossary", "reference")
        + contents("Manual", "docs/*", "CONTRIBUTING", "credits")
        + contents("For teachers", "docs/plans/*", "answers"),
        "symptoms.md": page_from(
            first, "Find your symptom", "Symptom index", "**When yours is not"
        ),
        "glossary.md": page_from(first, "Glossary", "Glossary", "Next: "),
        "beliefs.md": beliefs(chapters),
        "reference.rst": reference(),
        "answers.md": exercises.answer_key(),
    }
    for name, source in {"CONTRIBUTING.md": "", "LICENSE": "", "credits.md": CREDITS}.items():
        pages[name] = (ROOT / (source or name)).read_text(encoding="utf-8")
    pages["credits.md"] = re.sub(r"\[([^]]+)\]\((?!http)[^)]+\)", r"\1", pages["credits.md"])
    (folder / "notebooks").mkdir()
    for name, text in pages.items():
        (folder / name).write_text(text, encoding="utf-8")
    for page in (folder / "docs").rglob("*.md"):
        text = page.read_text(encoding="utf-8").replace(CREDITS, "credits.md")
        page.write_text(text.replace("../README.md", "../index.md"), encoding="utf-8")


def main(arguments: list[str]) -> int:
    (out,) = arguments or [str(ROOT / "build" / "site")]
    with tempfile.TemporaryDirectory() as name:
        (sources := Path(name, "sources")).mkdir()
        write_sources(sources)
        # Any warning, such as a broken link, fails the build.
        options = ["-q", "-W", "--keep-going", "-b", "html", "-d", str(Path(name, "cache"))]
        status = build_main([*options, str(sources), out])
    print(f"Open {Path(out, 'index.html')}" if status == 0 else "The site has the faults above.")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
