import doctest
import importlib
import pkgutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import torchclinic as tc

ROOT = Path(tc.__file__).parent
MODULES = [module.name for module in pkgutil.walk_packages([str(ROOT)], "torchclinic.")]
TOPICS = [name for name in tc.__all__ if name.islower() and name != "course"]


@pytest.mark.slow
def test_the_package_and_its_topics_import_nothing_heavier_than_torch():
    code = (
        f"import sys, torchclinic as tc; [getattr(tc, name) for name in {TOPICS}]; "
        "heavy = {'ray', 'pandas', 'matplotlib', 'torch_pruning', 'torchvision', 'sklearn'}; "
        "print(sorted(heavy & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(tc, "memroy")


def test_the_version_is_stated_alike_in_both_places():
    assert tc.__version__ == metadata.version("torchclinic")


def test_requirements_are_lower_bounds():
    for requirement in metadata.requires("torchclinic"):
        bounds = requirement.split(";")[0]
        assert ">=" in bounds and "==" not in bounds and "<" not in bounds


@pytest.mark.parametrize(
    "name", [n for n in MODULES if ">>>" in (importlib.import_module(n).__loader__.get_source(n))]
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed
