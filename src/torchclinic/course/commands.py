"""The parts of the `torchclinic` command that serve a class."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from torchclinic import course, tuning
from torchclinic._text import listed
from torchclinic.course import workbook
from torchclinic.report import ClinicError, Finding, Report

_INSTALL_LAB = "Install it with `pip install jupyterlab`."


def lab(folder: str | None, jupyter_options: list[str]) -> Report:
    """Open a workbook in JupyterLab, and write it first if it is not there."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise ClinicError(f"JupyterLab is not installed. {_INSTALL_LAB}")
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


def doctor(*, with_ray: bool) -> Report:
    """Chapter 00's check, and a real trial of what a class depends on. It leaves no files."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        findings = list(course.check_environment().findings)
        findings.append(_trial("training", "Training a small model", _train))
        if with_ray:
            findings.append(_trial("ray", "Starting Ray and running a task", _run_a_task))
    if importlib.util.find_spec("jupyterlab") is None:
        findings.append(Finding("no-jupyterlab", "warning", "JupyterLab is missing.", _INSTALL_LAB))
    return Report(findings, title="This machine")


def _trial(code: str, what: str, work: Callable[[], None]) -> Finding:
    start = time.perf_counter()
    try:
        work()
    except Exception as error:
        message = f"{what} failed with {type(error).__name__}: {listed([error])}"
        return Finding(code, "error", message, "Install the course again, in a new environment.")
    return Finding(code, "info", f"{what} took {time.perf_counter() - start:.0f} s.")


def _train() -> None:
    data = course.images()
    model = course.small_cnn().to("cuda" if torch.cuda.is_available() else "cpu")
    course.train(model, torch.optim.Adam(model.parameters(), lr=0.01), data.train.take(3000))
    if not course.accuracy(model, data.validation) > 2 * data.chance:
        raise ArithmeticError("it did not learn")


def _run_a_task() -> None:
    with tuning.cluster("local", num_cpus=1):
        import ray

        ray.get(ray.remote(lambda: None).remote(), timeout=120)
