"""Awkward paths and permissions, for `save`, `load` and `checkpoint fix` alike."""

import contextlib
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchclinic as tc
from torchclinic.checkpoints.fixing import fix

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and links")


@pytest.fixture(params=["save", "fix", "fix to safetensors"])
def writer(request, build):
    """The model, a function that writes it to a path, and the suffix to use."""
    model = build()
    torch.save(model.state_dict(), "source.pt")
    if request.param == "save":
        return model, lambda path: tc.checkpoints.save(model, path), ".pt"
    suffix = ".pt" if request.param == "fix" else ".safetensors"
    return model, lambda path: fix("source.pt", path, force=True), suffix


def test_unusual_names(writer, loads, monkeypatch):
    model, write, suffix = writer
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    for name in ("a" * (250 - len(suffix)), "é" * 119, "~/mine", "a\x1b[2J\nb"):
        assert "\x1b" not in str(write(name + suffix))
        loads(model, path=name + suffix)
    assert Path(f"home/mine{suffix}").exists()


def test_a_read_only_target_is_left_alone(writer):
    _, write, suffix = writer
    (target := Path(f"best{suffix}")).write_text("earlier")
    target.chmod(0o444)
    with pytest.raises(tc.ClinicError, match="read-only"):
        write(target)
    assert target.read_text() == "earlier" and len(os.listdir()) == 2


def test_a_private_target_is_private_throughout(writer, loads, monkeypatch):
    model, write, suffix = writer
    (target := Path(f"secret{suffix}")).touch(0o600)
    modes = []
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode))
    write(target)
    assert [stat.S_IMODE(mode) for mode in (*modes, target.stat().st_mode)] == [0o600, 0o600]
    loads(model, path=target)


def test_paths_that_lead_nowhere(writer, refuses):
    _, write, suffix = writer
    Path(f"loop{suffix}").symlink_to(f"loop{suffix}")
    for name in ("loop", f"loop{suffix}/inner", "a" * 300, "absent\x1b[2J/a"):
        with pytest.raises(tc.ClinicError, match="Cannot write") as refusal:
            write(name + suffix)
        assert "\x1b" not in str(refusal.value) + refuses("Cannot read", path=name + suffix)
    os.mkfifo("pipe.pt")
    refuses("not a regular file", path="pipe.pt")


@contextlib.contextmanager
def not_as_root():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_no_permission(build):
    model = build()
    tc.checkpoints.save(model, "file.pt")
    Path("file.pt").chmod(0)
    Path("closed").mkdir(0o500)
    with pytest.raises(tc.ClinicError, match="that you may read it"), not_as_root():
        tc.checkpoints.load(model, "file.pt")
    with pytest.raises(tc.ClinicError, match="Permission denied"), not_as_root():
        tc.checkpoints.save(model, "closed/file.pt")


@pytest.mark.slow
def test_output_piped_into_head():
    torch.save({f"layer{i}.weight": torch.ones(1) for i in range(2000)}, "file.pt")
    command = [sys.executable, "-m", "torchclinic", "checkpoint", "inspect", "file.pt", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"{\n"
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
