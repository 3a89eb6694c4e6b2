"""`torchclinic doctor`: try what a class depends on."""

import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Callable

import torch

from torchclinic import tuning
from torchclinic._core.devices import best_device
from torchclinic._text import listed
from torchclinic.course.data import images
from torchclinic.course.environment import check_environment
from torchclinic.course.lab import INSTALL_LAB
from torchclinic.course.models import small_cnn
from torchclinic.course.training import accuracy, train
from torchclinic.report import Finding, Report


def doctor(*, with_ray: bool) -> Report:
    """Chapter 00's check, and a real trial of what a class depends on. It leaves no files."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        findings = list(check_environment().findings)
        findings.append(_trial("training", "Training a small model", _train))
        if with_ray:
            findings.append(_trial("ray", "Starting Ray and running a task", _run_a_task))
    if importlib.util.find_spec("jupyterlab") is None:
        findings.append(Finding("no-jupyterlab", "warning", "JupyterLab is missing.", INSTALL_LAB))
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
    data = images()
    model = small_cnn().to(best_device())
    train(model, torch.optim.Adam(model.parameters(), lr=0.01), data.train.take(3000))
    if not accuracy(model, data.validation) > 2 * data.chance:
        raise ArithmeticError("it did not learn")


def _run_a_task() -> None:
    with tuning.cluster("local", num_cpus=1):
        import ray

        ray.get(ray.remote(lambda: None).remote(), timeout=120)
