import copy
import random
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import torchclinic as tc

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and rlimits")


def train(model, optimizer, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.arange(20.0).reshape(5, 4).sin()).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        if scheduler is not None:
            scheduler.step()


def equal(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_plain_torch_opens_it_and_extra_comes_back(build):
    model = build()
    model.head = torch.compile(model.head, backend="eager")
    extra = {"args": Namespace(out=Path("a")), "best": np.float32(0.5), "ids": np.arange(3), 1: {2}}
    optimizer = Adam(model.parameters(), lr=np.float64(0.1))
    train(model, optimizer)
    tc.checkpoints.save(nn.DataParallel(model), "file.pt", optimizer=optimizer, extra=extra)
    saved = torch.load("file.pt", weights_only=True)
    assert saved["torchclinic_format"] == 1 and list(saved["model"]) == list(build().state_dict())
    assert list(saved["optimizer"]["state"]) == [name for name, _ in build().named_parameters()]
    np.testing.assert_equal(tc.checkpoints.load(build(), "file.pt").extra, extra)


def test_a_file_of_format_1_still_resumes():
    """format1.pt is Linear(2, 1) with weights of 1, after one step of Adam under StepLR."""
    model = nn.Linear(2, 1)
    optimizer = Adam(model.parameters())
    scheduler = lr_scheduler.StepLR(optimizer, 5)
    path = Path(__file__).with_name("format1.pt")
    report = tc.checkpoints.load(model, path, optimizer=optimizer, scheduler=scheduler)
    assert report.extra == {"epoch": 1, "args": Namespace(out=Path("runs"))}
    assert model.weight.flatten().tolist() == pytest.approx([0.9, 0.9])
    assert optimizer.state[model.bias]["exp_avg"].item() == pytest.approx(0.1)
    assert (scheduler.last_epoch, scheduler.step_size) == (1, 1)
    assert random.random() == random.Random(0).random()


def test_a_later_format_is_refused(build, refuses):
    refuses("newer format", {"torchclinic_format": 2, "model": build().state_dict()})


@pytest.mark.parametrize(
    "kind", [Adam, torch.optim.NAdam, torch.optim.Adafactor, torch.optim.Rprop]
)
def test_state_is_matched_by_name_in_any_order(build, kind):
    def parts(model, order):
        layers = [(model.body, 0.01), (model.norm, 0.02), (model.head, 0.03)][::order]
        optimizer = kind([{"params": list(m.parameters())[::order], "lr": lr} for m, lr in layers])
        inner = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        return {
            "optimizer": optimizer,
            "scheduler": lr_scheduler.SequentialLR(optimizer, inner, [4]),
        }

    source, model = build(), build()
    theirs, ours = parts(source, 1), parts(model, -1)
    train(source, **theirs)
    tc.checkpoints.save(source, "file.pt", **theirs)
    tc.checkpoints.load(nn.DataParallel(model), "file.pt", **ours)
    Path("file.pt").write_bytes(b"")  # nothing that was loaded may still point into the file
    train(source, **theirs)
    train(model, **ours)
    assert equal(model, source)


@pytest.mark.parametrize("named", [True, False])
def test_other_peoples_optimizers(build, named):
    source, model = nn.DataParallel(build()), build()
    theirs = Adam(source.named_parameters() if named else source.parameters())
    ours = Adam(list(model.parameters())[:: -1 if named else 1])
    schedulers = [lr_scheduler.StepLR(optimizer, 2) for optimizer in (theirs, ours)]
    train(source, theirs, schedulers[0])
    saved = {"net": source, "opt": theirs, "sched": schedulers[0]}
    torch.save({name: part.state_dict() for name, part in saved.items()}, "file.pt")
    report = tc.checkpoints.load(model, "file.pt", optimizer=ours, scheduler=schedulers[1])
    assert ("optimizer-by-position" in {finding.code for finding in report.findings}) != named
    train(source, theirs, schedulers[0])
    train(model, ours, schedulers[1])
    assert equal(model, source)


def test_an_optimizer_that_does_not_fit_changes_nothing(build, refuses):
    source, model = build(), build()
    tc.checkpoints.save(source, "file.pt")
    refuses("no optimizer state", model=model, optimizer=Adam(model.parameters()))
    theirs, ours = Adam(source.parameters()), Adam(model.parameters())
    tc.checkpoints.save(
        source, "file.pt", optimizer=theirs, scheduler=lr_scheduler.StepLR(theirs, 1)
    )
    refuses("saved with Adam", model=model, optimizer=SGD(model.parameters()))
    refuses("none of its groups", model=model, optimizer=Adam(model.head.parameters()))
    refuses("rebind", model=model, optimizer=theirs)
    refuses("saved with StepLR", model=model, optimizer=ours, scheduler=lr_scheduler.LinearLR(ours))
    refuses("same optimizer", model=model, scheduler=lr_scheduler.StepLR(ours, 1))
    other = {"model": source.state_dict(), "optimizer": theirs.state_dict()}
    refuses("another kind", other, model=model, optimizer=SGD(model.parameters()))


def test_a_late_failure_rolls_the_optimizer_back(build, refuses):
    source, model = build(), build()
    theirs, ours = Adam(source.parameters(), lr=0.5), Adam(model.parameters())
    train(source, theirs)
    tc.checkpoints.save(source, "file.pt", optimizer=theirs)
    ours.register_load_state_dict_post_hook(lambda _: 1 / 0)
    before = copy.deepcopy(ours.state_dict())
    refuses("ZeroDivisionError", model=model, optimizer=ours)
    assert ours.state_dict() == before


def test_random_state_is_restored_only_with_an_optimizer(build):
    model = build()
    optimizer = SGD(model.parameters())
    tc.checkpoints.save(model, "file.pt", optimizer=optimizer)
    drawn = torch.rand(1)
    tc.checkpoints.load(model, "file.pt")
    assert torch.rand(1) != drawn
    tc.checkpoints.load(model, "file.pt", optimizer=optimizer)
    assert torch.rand(1) == drawn


@pytest.mark.slow
@posix_only
def test_a_run_killed_while_saving_resumes_bit_for_bit():
    def run(*arguments):
        script = Path(__file__).with_name("resumable_run.py")
        return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)

    assert run("unbroken.pt").returncode == 0 and run("broken.pt", "die").returncode == -9
    assert run("broken.pt").stdout == "3\n"
    unbroken, resumed = torch.load("unbroken.pt"), torch.load("broken.pt")
    assert resumed["extra"] == {"done": 8}
    for part in (lambda file: file["model"], lambda file: file["optimizer"]["state"]):
        torch.testing.assert_close(part(resumed), part(unbroken), rtol=0, atol=0)


@posix_only
def test_a_write_that_the_system_cuts_short_leaves_the_earlier_file():
    import resource

    Path("file.pt").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(tc.ClinicError, match="disk has room"):
            tc.checkpoints.save(nn.Linear(500, 500), "file.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_what_cannot_be_saved(build):
    loop = []
    loop.append(loop)
    attempts = {
        r"extra\['f'\] is a function": (build(), "file.pt", {"f": train}),
        "contains itself": (build(), "file.pt", loop),
        "no values yet": (nn.LazyLinear(2), "file.pt", None),
        "Cannot write": (build(), "absent/file.pt", None),
        "not a regular file": (build(), ".", None),
        "name the file .pt": (build(), "file.safetensors", None),
    }
    for words, (model, path, extra) in attempts.items():
        with pytest.raises(tc.ClinicError, match=words):
            tc.checkpoints.save(model, path, extra=extra)
    assert not list(Path().iterdir())


def test_a_gans_file_gives_each_model_its_own_optimizer_and_scheduler(build, refuses):
    def parts(model, lr):
        optimizer = Adam(model.parameters(), lr)
        inner = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.LinearLR(optimizer)]
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": lr_scheduler.ChainedScheduler(inner),
        }

    theirs, ours = {"g": parts(build(), 0.1), "d": parts(build(1), 0.2)}, parts(build(), 0.5)
    for each in theirs.values():
        train(**each)
    saved = {n: {k: part.state_dict() for k, part in each.items()} for n, each in theirs.items()}
    torch.save(saved, "file.pt")
    tc.checkpoints.load(path="file.pt", key="g", **ours)
    assert ours["scheduler"].get_last_lr() == theirs["g"]["scheduler"].get_last_lr()
    adamax = torch.optim.Adamax(ours["model"].parameters())
    refuses("another kind", model=ours["model"], optimizer=adamax)
