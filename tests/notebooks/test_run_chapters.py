"""The script that runs chapters without Jupyter."""

import json
import sys
from pathlib import Path

import pytest
import run_chapters

pytestmark = pytest.mark.slow


def run(*sources, options=()):
    cells = [{"cell_type": "code", "source": [source]} for source in sources]
    Path("tiny.ipynb").write_text(json.dumps({"cells": cells}))
    status = run_chapters.main(["tiny.ipynb", "--json", "out.json", *options])
    return status, json.loads(Path("out.json").read_text())["tiny"]


def test_what_lacks_a_package_is_skipped_and_never_passes_on_a_stale_value():
    status, result = run(
        "import absent_package.part as absent\nmodel = 'dense'",
        "assert model == 'dense'\nopen('litter', 'w').close()",
        "model = absent.prune(model)",
        "assert model",
        "%xdel model",
        "model = 1\n[model for model in []]",
    )
    lacks, kernel = "needs absent_package", "needs a notebook's kernel"
    assert [c.get("reason") for c in result["cells"]] == [lacks, None, lacks, lacks, kernel, None]
    assert (status, result["passed"], result["skipped"], result["device"]) == (0, 2, 4, "cpu")
    assert not Path("litter").exists()


def test_mistakes_fail_and_the_run_goes_on():
    status, result = run("typo", "import json.absent", "assert 1 > 2", "pass")
    assert (status, result["failed"], result["passed"]) == (1, 3, 1)
    assert "assert 1 > 2" in result["cells"][2]["error"]


@pytest.mark.parametrize(
    ("source", "limit", "words"),
    [("import os; os._exit(0)", "60", "status 0"), ("import time; time.sleep(99)", "1", "limit")],
)
def test_a_chapter_that_dies_or_hangs_fails(source, limit, words):
    status, result = run(source, "pass", options=["--seconds", limit])
    assert status == 1 and [cell["status"] for cell in result["cells"]] == ["failed", "skipped"]
    assert words in result["cells"][0]["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs Linux")
def test_the_standin_lacks_float64_also_in_a_chapters_own_processes():
    make = "import torch; torch.ones(1, device=torch.accelerator.current_accelerator()).double()"
    child = f"import subprocess, sys; assert subprocess.call([sys.executable, '-c', {make!r}])"
    _, result = run(make, child, options=["--standin"])
    assert result["device"] == "standin" and "float64" in result["cells"][0]["error"]
    assert result["cells"][1]["status"] == "passed"
