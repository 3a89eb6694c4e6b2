"""`gpus()` against a stand-in executable. torch's side of the match is mocked."""

import shlex
import sys
from types import SimpleNamespace

import pytest
import torch

import torchclinic as tc

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
TWO_CARDS = "0, GPU-aaa, 35, 1024, 16384, Tesla T4\n1, GPU-bbb, [N/A], [N/A], 8192, Odd, <b>Card"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def arrange(says=None, status=0, torch_sees=(), visible=None):
        if says is not None:
            program = tmp_path / "nvidia-smi"
            program.write_text(f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(says)}\nexit {status}\n")
            program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(torch_sees))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(torch_sees))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=torch_sees[i])
        )
        return tc.memory.gpus()

    return arrange


def test_no_program(machine):
    cards = machine()
    assert not cards and cards.status == "no-nvidia-smi" and "not on the PATH" in str(cards)


@pytest.mark.parametrize("status", [0, 9])
def test_a_driver_error_is_quoted(machine, status):
    cards = machine("Failed to initialize NVML: Driver/library version mismatch", status)
    assert not cards and cards.status == "driver-error" and "version mismatch" in str(cards)


def test_a_driver_with_no_cards(machine):
    assert machine("No devices were found", 6).status == "no-cards"


def test_one_lost_card_does_not_hide_the_others(machine):
    cards = machine(f"Unable to determine the device handle for GPU2\n{TWO_CARDS}", 15)
    assert len(cards) == 2 and cards.status == "driver-error" and "GPU2" in str(cards)


def test_figures_and_unknowns(machine):
    cards = machine(TWO_CARDS, torch_sees=["aaa", "bbb"])
    assert (cards[0].load, cards[0].memory_used, cards[0].memory_total) == (0.35, 2**30, 2**34)
    assert (cards[1].load, cards[1].memory_used, cards[1].name) == (None, None, "Odd, <b>Card")
    assert str(cards).count("unknown") == 2 and "<b>" not in cards._repr_html_()


def test_cards_are_matched_by_uuid(machine):
    cards = machine(TWO_CARDS, torch_sees=["bbb"], visible="1")
    assert [card.device for card in cards] == [None, torch.device("cuda:0")]
    assert cards.status == "ok" and "CUDA_VISIBLE_DEVICES" in cards.note


def test_hidden_cards_are_told_from_unusable_ones(machine):
    assert machine(TWO_CARDS, visible="").status == "hidden"
    assert machine(TWO_CARDS).status == "unusable"
