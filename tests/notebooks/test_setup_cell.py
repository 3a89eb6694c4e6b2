"""The first cell of every notebook, with pip replaced by a recorder."""

import importlib.util
import subprocess
from pathlib import Path
from unittest import mock

import nbformat
import pytest

CELLS = {
    next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    for path in (Path(__file__).parents[2] / "notebooks").glob("*.ipynb")
}


def pip_installs(source="", present=False, status=0):
    (cell,) = CELLS
    reply = subprocess.CompletedProcess([], status, b"", b"pip's own words")
    with (
        mock.patch.object(importlib.util, "find_spec", return_value=present or None),
        mock.patch.object(subprocess, "run", return_value=reply) as run,
    ):
        exec(cell.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
    return [call.args[0][-1] for call in run.call_args_list]


def test_it_is_the_same_everywhere_and_does_nothing_where_installed():
    assert len(CELLS) == 1 and pip_installs("file:///course", present=True) == []


def test_with_no_source_it_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"Set SOURCE.*or upload"):
        pip_installs()


@pytest.mark.parametrize("source", ["file:///course", "git+file:///course"])
def test_a_git_url(source):
    assert pip_installs(source) == ["git+file:///course"]


def test_the_bare_name_never_reaches_the_package_index():
    assert pip_installs("torchclinic") == ["git+torchclinic"]


def test_an_uploaded_wheel_and_a_failed_install():
    wheel = Path("torchclinic-0.1.0-py3-none-any.whl")
    wheel.touch()
    assert pip_installs() == [str(wheel.resolve())]
    with pytest.raises(RuntimeError, match="pip's own words"):
        pip_installs(status=1)
