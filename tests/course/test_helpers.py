from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import matplotlib as mpl
import psutil
import pytest
import torch

from torchclinic import ClinicError, course
from torchclinic._core.patching import swapped
from torchclinic.course import figures, standins


def test_expect_error_prints_a_short_form_and_keeps_the_whole(capsys):
    with course.expect_error(KeyError, "word", lines=2) as caught:
        raise KeyError("word " * 500)
    printed = capsys.readouterr().out
    assert printed.startswith("KeyError") and printed.count("\n") == 2
    assert caught.message.count("word") == 500


def test_expect_error_fails_when_the_error_is_absent_or_different():
    with pytest.raises(AssertionError, match="without"), course.expect_error(KeyError, "a"):
        pass
    with pytest.raises(KeyError), course.expect_error(KeyError, "a"):
        raise KeyError("b")
    with pytest.raises(ValueError, match="a"), course.expect_error(KeyError, "a"):
        raise ValueError("a")


def test_the_seed_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("TORCHCLINIC_SEED", "7")
    assert course.start() == torch.initial_seed() == 7
    monkeypatch.setenv("TORCHCLINIC_SEED", "-1")
    with pytest.raises(ClinicError, match="whole number"):
        course.start()


def test_accuracy_leaves_modes_and_buffers_alone():
    model, split = course.small_cnn(), course.Split(torch.randn(6, 1, 28, 28), torch.arange(6))
    wanted = (model.eval()(split.x).argmax(dim=1) == split.y).float().mean().item()
    model.train().bn2.eval()
    assert course.accuracy(model, split, batch_size=4) == pytest.approx(wanted)
    assert model.bn1.training and not model.bn2.training and model.bn1.num_batches_tracked == 0


def test_tables_keep_text_as_text_and_refuse_ragged_rows():
    assert "<b>" not in course.table(["<b>"], [["<b>"]])._repr_html_()
    with pytest.raises(ClinicError, match="one cell for each column"):
        course.table(["a", "b"], [[1]])


def test_figures_draw_their_data_and_leave_matplotlib_alone():
    before = dict(mpl.rcParams)
    lines = figures.curves({"a": [3, 1]}, title="T", xlabel="x", ylabel="y")
    bars = figures.bars({"a": 2, "b": 5}, title="T", xlabel="x")
    assert lines.figure.axes[0].lines[0].get_xydata().tolist() == [[1, 3], [2, 1]]
    assert [bar.get_width() for bar in bars.figure.axes[0].patches] == [2, 5]
    assert lines.png.startswith(b"\x89PNG") and lines._repr_png_()[1]["alt"] == lines.alt
    assert dict(mpl.rcParams) == before


def test_real_gputil_reads_the_simulated_card_only_inside_the_block():
    import GPUtil

    with standins.simulated_card(lambda: 100 * 2**20, 400 * 2**20):
        (card,) = GPUtil.getGPUs()
    assert (card.name, card.memoryUsed, card.memoryUtil) == ("Simulated card", 100, 0.25)
    assert "Simulated card" not in [card.name for card in GPUtil.getGPUs()]


def test_the_environment_check_gives_a_remedy_for_each_fault(monkeypatch):
    assert course.check_environment().ok

    def version(name):
        if name == "ray":
            raise metadata.PackageNotFoundError(name)
        return "1.0" if name == "torch" else "9999"

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1, total=9))
    Path("outputs").rmdir()
    Path("outputs").touch()
    found = {f.code: f for f in course.check_environment().findings if f.fix}
    assert found["package-old"].severity == found["read-only"].severity == "error"
    assert found["package-missing"].severity == found["memory-low"].severity == "warning"
    assert "ray[tune]" in found["package-missing"].fix


def test_a_model_learns_on_its_own_device_from_rows_on_the_cpu(device):
    y = torch.arange(64) % 2
    split = course.Split(torch.randn(64, 1, 28, 28) + 2 * y.view(-1, 1, 1, 1), y)
    model = course.small_cnn(classes=2, widths=(4, 4, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = course.train(model, optimizer, split, epochs=4, batch_size=8)
    assert losses[-1] < losses[0] / 2
    assert course.accuracy(model, split) == course.accuracy(model, split.to(device)) > 0.9


def test_results_turn_into_plain_data():
    assert course.table(["a", 1], [[(2, 3), None]]).to_dict() == {
        "header": ["a", 1],
        "rows": [["(2, 3)", "None"]],
    }
    outcome = course.check("00.1", lambda model: 0)
    wanted = {"number": "00.1", "status": "not yet", "message": outcome.message, "passed": False}
    assert outcome.to_dict() == wanted


def test_a_swap_is_undone_after_an_error_and_adds_no_attribute():
    table = course.table(["a"], [])
    with pytest.raises(KeyError), swapped(table, "rows", 1), swapped(table, "to_dict", 2):
        raise KeyError(table.rows + table.to_dict)
    assert vars(table) == {"header": ["a"], "rows": []}
    with pytest.raises(AttributeError), swapped(table, "renamed", 1):
        pass
