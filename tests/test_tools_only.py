"""With only torch and NumPy installed, a tool works or says what to install."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from torchclinic._core import packages

PROGRAM = Path(__file__).with_name("tools_only.py")


@pytest.mark.slow
def test_each_tool_works_or_names_the_package_that_it_needs():
    run = subprocess.run([sys.executable, "-P", PROGRAM], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == {}


def test_the_package_behind_a_librarys_own_error_is_named(tmp_path, monkeypatch):
    (tmp_path / "wrapping.py").write_text(
        "try: import absent.part\nexcept ImportError as error: raise ImportError from error"
    )
    (tmp_path / "broken.py").write_text("from os import nothing")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(packages.MissingPackageError, match="`pip install absent`"):
        packages.require("wrapping", "This")
    for module in ("broken", "torchclinic.absent"):
        with pytest.raises(ImportError) as raised:
            packages.require(module, "This")
        assert "pip" not in str(raised.value)


def test_the_remedy_for_ray_keeps_pyarrow():
    wanted = f'pip install "ray[tune]" pyarrow=={version("pyarrow")}'
    assert packages.install_command('"ray[tune]"') == wanted
    assert packages.install_command("pandas") == "pip install pandas"
