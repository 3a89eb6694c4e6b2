"""Work through a learner's copy of each chapter in JupyterLab, in a real Chromium.

python scripts/browse_chapters.py NOTEBOOK...

It opens every fold, runs all cells, moves every control, answers every exercise, and checks that
text can be read in both themes. Screenshots go to build/browser, for a person to look at.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chromium
import nbformat
from playwright.sync_api import Error, Locator, Page, expect

from torchclinic.course import exercises, workbook
from torchclinic.course.proofs import NOTE

SHOTS = Path(__file__).resolve().parents[1] / "build" / "browser"
TIMEOUT_MS = 90_000
SETTINGS = {
    # Otherwise only the cells in view are in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
SERVER = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--expose-app-in-browser",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
# The toolbar says "idle" before there is a kernel, when Run All would run nothing.
KERNEL_IS_READY = (
    "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
)
# Text whose colour has a contrast ratio under 3 with the first solid background behind it.
FAINT_TEXT = """() => {
  const numbers = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = ([r, g, b]) => [r, g, b].map(v => (v / 255) ** 2.2)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = element => {
    const colour = numbers(getComputedStyle(element).backgroundColor);
    return (colour[3] ?? 1) > 0.9 ? colour : behind(element.parentElement);
  };
  return [...document.querySelectorAll('.jp-RenderedMarkdown *, .jp-OutputArea-output *')]
    .filter(e => !e.closest('pre code'))  // JupyterLab's own syntax colours
    .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.data?.trim()))
    .filter(e => {
      const [a, b] = [light(numbers(getComputedStyle(e).color)), light(behind(e))];
      return Math.max(a, b) / Math.min(a, b) < 3;
    }).map(e => e.textContent.slice(0, 60));
}"""


@contextmanager
def jupyterlab(folder: Path) -> Iterator[str]:
    """A server of our own, on loopback. Yields its address, with `{}` for a notebook's name."""
    workbook.init(folder / "workbook")
    for name, values in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    settings = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JUPYTER_TOKEN": token,
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
    }
    command, log = [sys.executable, "-m", "jupyterlab", *SERVER], folder / "log"
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=folder / "workbook", env=settings, stderr=file)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            if server.poll() is not None:
                sys.exit(f"JupyterLab did not start:\n{log.read_text()}")
            time.sleep(0.5)
        yield f"{address[0]}/lab/tree/{{}}?token={token}"
    finally:
        server.terminate()
        server.wait()


def command(page: Page, name: str, **arguments: str) -> None:
    page.evaluate(
        "async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments]
    )


def before_running(page: Page, tagged: dict[str, list[Locator]]) -> Iterator[str]:
    expect(page.locator(".jp-OutputArea-output")).to_have_count(len(tagged["diagram"]))
    for cell in tagged["proof"] + tagged["diagram"] + tagged["setup"]:
        expect(cell.locator(".cm-editor")).to_be_hidden()
    for fold in page.locator(".jp-RenderedMarkdown details").all():
        inside = fold.locator("> :not(summary)").first
        expect(inside).to_be_hidden()
        fold.locator("summary").click()
        expect(inside).to_be_visible()
    for text in page.locator(".jp-RenderedMarkdown :is(p, li, summary):not(:has(code))").all():
        if re.search(r"\*\*|\$|`", words := text.inner_text()):
            yield f"Markdown or a formula did not render: {words[:80]}"
    yield from (f"a formula: {e}" for e in page.locator("mjx-merror").all_inner_texts())


def move_controls(cell: Locator) -> Iterator[str]:
    view = cell.locator(".widget-html-content")
    expect(view).to_be_visible()
    for control in cell.locator(".noUi-handle, select").all():
        before = view.inner_html()
        if control.get_attribute("role") == "slider":
            at_the_end = control.evaluate("e => e.ariaValueNow == e.ariaValueMax")
            control.press("ArrowLeft" if at_the_end else "ArrowRight")
        else:
            control.select_option(index=control.evaluate("e => (e.selectedIndex + 1) % e.length"))
        for _ in range(100):
            if view.inner_html() != before:
                break
            time.sleep(0.1)
        else:
            yield "a control changes nothing"
        if "These settings fail" in view.inner_text():
            yield view.inner_text()


def answer(page: Page, cell: Locator, source: str) -> None:
    number = re.search(r'course\.check\("(.*?)"', source)[1]
    solution = exercises.solution_code(exercises.find(number))
    expect(cell).to_contain_text(re.compile(f"Exercise {number}: not "))
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(f"{solution}\n\n{source.splitlines()[-1]}")
    page.keyboard.press("Control+Enter")
    expect(cell).to_contain_text(f"Exercise {number}: passed")


def photograph(page: Page, name: str) -> None:
    scroller, screen = page.locator(".jp-WindowedPanel-outer").first, 0
    page.set_viewport_size({"width": 1100, "height": 2400})
    while scroller.evaluate("(e, n) => (e.scrollTop = n * 2200) < e.scrollHeight - 2200", screen):
        screen += 1
        page.screenshot(path=SHOTS / f"{name}-{screen:02}.png")


def work_through(page: Page, notebook: Path) -> Iterator[str]:
    sources = nbformat.read(notebook, 4).cells
    cells = page.locator(".jp-Notebook .jp-Cell")
    expect(cells).to_have_count(len(sources))
    page.wait_for_function(KERNEL_IS_READY, timeout=TIMEOUT_MS)
    places = {
        tag: [i for i, cell in enumerate(sources) if tag in cell.metadata.get("tags", ())]
        for tag in ("setup", "proof", "diagram", "try-it", "exercise")
    }
    tagged = {tag: list(map(cells.nth, indices)) for tag, indices in places.items()}
    command(page, "application:toggle-left-area")
    yield from before_running(page, tagged)

    command(page, "notebook:run-all-cells")
    stderr = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    notes = page.locator(".jp-OutputArea-output", has_text=NOTE)
    yield from stderr.all_inner_texts() + notes.all_inner_texts()
    for cell in tagged["try-it"]:
        yield from move_controls(cell)
    for index in places["exercise"]:
        answer(page, cells.nth(index), sources[index].source)
    for old in SHOTS.glob(f"{notebook.name[:2]}-*"):
        old.unlink()
    for theme in ("Light", "Dark"):
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        yield from (f"faint in the {theme} theme: {text}" for text in page.evaluate(FAINT_TEXT))
        photograph(page, f"{notebook.name[:2]}-{theme.lower()}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="+", type=Path)
    notebooks, count = parser.parse_args().notebooks, 0
    expect.set_options(timeout=TIMEOUT_MS)
    with chromium.launched() as browser:
        for notebook in notebooks:
            print(notebook.stem, flush=True)
            with tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as address:
                page = browser.new_page(viewport={"width": 1100, "height": 900})
                page.goto(address.format(notebook.name))
                faults: list[str] = []
                try:
                    faults.extend(work_through(page, notebook))  # keeps those before an error
                except (AssertionError, Error) as error:
                    faults.append(str(error)[:1500])
                    page.screenshot(path=SHOTS / f"{notebook.name[:2]}-failed.png")
                page.close()
            count += len(faults)
            print("".join(f"  FAULT {fault}\n" for fault in faults), end="", flush=True)
    print(f"{count} faults")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
