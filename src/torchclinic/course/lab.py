"""`torchclinic lab`: open a workbook in JupyterLab."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from torchclinic.course import workbook
from torchclinic.report import ClinicError, Report

INSTALL_LAB = "Install it with `pip install jupyterlab`."


def lab(folder: str | None, jupyter_options: list[str]) -> Report:
    """Open a workbook in JupyterLab, and write it first if it is not there."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise ClinicError(f"JupyterLab is not installed. {INSTALL_LAB}")
    here = "." if Path(workbook.FIRST).exists() else "torch-clinic"
    place = Path(folder or here).expanduser()
    if not (place / workbook.FIRST).exists():
        print(workbook.init(place), flush=True)
    command = [sys.executable, "-m", "jupyterlab", workbook.FIRST, *jupyter_options]
    # The default kernel is started as `python`, which must be this one.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with subprocess.Popen(command, cwd=place, env={**os.environ, "PATH": path}) as server:
        while server.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # Jupyter gets it too, and asks first
                server.wait()
    if server.returncode > 0:
        raise ClinicError("JupyterLab stopped with an error. Its own message is above.")
    return Report(title="JupyterLab")
