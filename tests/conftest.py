"""A test that takes the fixture `device` runs on the CPU, and on the accelerator if there is one.

`--device standin` and `--device standin-no-float64` run just those tests, on the stand-in.
"""

import re
import signal

import pytest
import torch

STANDINS = {"standin": True, "standin-no-float64": False}


def pytest_addoption(parser):
    choices = ["cpu", "accelerator", *STANDINS]
    parser.addoption("--device", choices=choices, help="run the tests that take a device on this")


def pytest_configure(config):
    # A shell starts its background jobs deaf to Ctrl-C, and tests here press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if (name := config.getoption("device")) in STANDINS:
        import standin

        standin.install(float64=STANDINS[name])


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    chosen = metafunc.config.getoption("device")
    if chosen not in (None, "cpu") and accelerator is None:
        raise pytest.UsageError("torch finds no accelerator on this machine.")
    names = ["cpu"] * (chosen in (None, "cpu"))
    names += [f"{accelerator.type}:0"] if accelerator and chosen != "cpu" else []
    metafunc.parametrize("device", list(map(torch.device, names)), ids=names)


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU may lack what the other files import."""
    if config.getoption("device") and collection_path.match("test_*.py"):
        takes_a_device = re.search(r"def \w+\([^)]*\bdevice\b", collection_path.read_text("utf-8"))
        return None if takes_a_device else True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [item for item in items if "device" in getattr(item, "fixturenames", ())]


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Every test starts from one seed, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
