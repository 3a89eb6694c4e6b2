import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel
from torchvision.models import mnasnet0_5

import torchclinic as tc
from torchclinic.cli import main


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = main(["checkpoint", *arguments, "--json"])
        output = json.loads(capsys.readouterr().out)
        return status, {f["code"]: f for f in output.get("findings", ())} or output

    return command


def test_inspect(build, run):
    model = nn.DataParallel(build())
    optimizer = torch.optim.Adam(model.parameters())
    saved = {"net": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 3}
    torch.save({**saved, "rng": torch.get_rng_state()}, "file.pt")
    status, found = run("inspect", "file.pt")
    assert status == 0 and set(found) == {"weights", "wrapped", "optimizer", "metadata"}
    assert "9 tensors, 76 values" in found["weights"]["message"]
    assert "epoch = 3" in found["metadata"]["message"]
    entries = tc.checkpoints.inspect("file.pt").entries
    assert entries["net"]["module.head.weight"] == {"shape": [3, 6], "dtype": "float32"}


@pytest.mark.parametrize(("out", "read"), [("a.pt", torch.load), ("a.safetensors", load_file)])
def test_fix_writes_what_plain_torch_loads_and_says_what_it_assumed(build, run, out, read):
    source = AveragedModel(build())
    prune.l1_unstructured(source.module.body, "weight", 0.5)
    source.module.head = nn.DataParallel(source.module.head)
    torch.save({"state_dict": source.state_dict(), "epoch": 1}, "file.pt")
    status, found = run("fix", "file.pt", out)
    assert status == 0 and {"assumed-swa", "assumed-masks"} < set(found)
    assert found["assumed-wrappers"]["names"] == ["module", "module.head.module"]
    model, x = build(), torch.randn(2, 4)
    model.load_state_dict(read(out))
    assert torch.equal(model(x), source(x))


@pytest.mark.slow
def test_fix_keeps_real_children_ties_and_layer_versions(run):
    model = nn.Sequential(OrderedDict(module=nn.Linear(2, 2), fc=nn.Linear(2, 2)))
    model.fc.weight = model.module.weight
    torch.save(nn.DataParallel(model).state_dict(), "file.pt")
    assert "assumed-children" in run("fix", "file.pt", "a.safetensors")[1]
    assert load_file("a.safetensors").keys() == model.state_dict().keys()
    torch.save(nn.DataParallel(mnasnet0_5()).state_dict(), "file.pt")
    run("fix", "file.pt", "a.pt")
    assert not mnasnet0_5().load_state_dict(torch.load("a.pt")).missing_keys


def test_fix_never_overwrites_or_chooses_unasked(build, run):
    ema = {f"net.{key}": value for key, value in build().state_dict().items()}
    torch.save({"raw": build().state_dict(), "ema": ema}, "file.pt")
    before = Path("file.pt").read_bytes()
    status, output = run("fix", "file.pt", "out.pt")
    assert status == 2 and "'raw', 'ema'" in output["error"]
    status, output = run("fix", "file.pt", "file.pt", "--key", "raw")
    assert status == 2 and "--force" in output["error"]
    assert [path.read_bytes() for path in Path().iterdir()] == [before]
    assert run("fix", "file.pt", "file.pt", "--key", "ema.net", "--force")[0] == 0
    assert torch.equal(torch.load("file.pt")["head.bias"], ema["net.head.bias"])


def test_diff(build, run):
    model = build()
    tc.checkpoints.save(model, "a.pt")
    state = nn.DataParallel(model).state_dict()
    torch.save(state, "b.pt")
    assert run("diff", "a.pt", "b.pt")[0] == 0
    state["module.head.bias"] = state["module.head.bias"] + 0.25
    state["module.body.bias"] = state["module.body.bias"].half()
    state["module.norm.bias"] = torch.ones(1)
    state["module.new"] = state.pop("module.body.weight")
    torch.save(state, "b.pt")
    status, found = run("diff", "a.pt", "b.pt")
    assert status == 1 and "0.25" in found["values-differ"]["message"]
    assert {code: finding["names"] for code, finding in found.items()} == {
        "only-in-first": ["body.weight"],
        "only-in-second": ["new"],
        "shape-differs": ["norm.bias"],
        "dtype-differs": ["body.bias"],
        "values-differ": ["head.bias"],
    }


@pytest.mark.slow
def test_the_installed_command_reports_errors_in_one_line():
    program = Path(sys.executable).with_name("torchclinic")
    result = subprocess.run(
        [program, "checkpoint", "inspect", "a\x1b"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "Cannot read a\\x1b" in result.stderr


def test_weights_with_unusual_names_are_not_overlooked(build, run):
    torch.save({"model": {"table": torch.ones(2)}, "loss": {"weight": torch.ones(2)}}, "file.pt")
    assert "2 sets of weights" in run("fix", "file.pt", "out.pt")[1]["error"]
    tc.checkpoints.save(averaged := AveragedModel(build()), "a.pt")
    torch.save({"net": averaged.module.state_dict(), "loss": torch.ones(())}, "b.pt")
    assert run("diff", "a.pt", "b.pt")[0] == 0
    assert run("fix", "b.pt", "out.pt")[1]["assumed-not-weights"]["names"] == ["loss"]
