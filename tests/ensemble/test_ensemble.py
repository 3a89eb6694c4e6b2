import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import torchclinic as tc
from torchclinic.ensemble import Ensemble

each_engine = pytest.mark.parametrize("engine", ["mlp", "vmap", "loop"])


def make(hidden=8):
    return nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, 2))


@pytest.fixture
def ensemble():
    return Ensemble([make() for _ in range(4)])


@pytest.fixture
def task():
    x, y = torch.randn(30, 3), torch.randn(30, 2)
    held_out = x[20:], y[20:]
    return {"x": x[:20], "y": y[:20], "loss": mse_loss, "lr": 0.1, "validation": held_out}


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.slow
@each_engine
def test_each_member_keeps_its_best_and_stops_alone(ensemble, task, engine):
    task |= {"lr": [0.1, 0.03, 0.01, 1e-5], "optimizer": "adam", "engine": engine, "shuffle": False}
    unstopped = copy.deepcopy(ensemble).fit(**task, epochs=40)
    history = ensemble.fit(**task, epochs=40, patience=3)
    trained = history.loss.isfinite().sum(0)
    assert history.stopped and len(trained.unique()) > 1
    for i, epochs in enumerate(trained.tolist()):
        scores = history.validation_loss[:epochs, i]
        torch.testing.assert_close(scores, unstopped.validation_loss[:epochs, i])
        assert history.best_epoch[i] == scores.argmin() + 1
        assert (i in history.stopped) == (epochs == history.best_epoch[i] + 3)
        for best, wanted in ((True, scores.min()), (False, scores[-1])):
            x, y = task["validation"]
            torch.testing.assert_close(mse_loss(ensemble.member(i, best)(x), y), wanted)
    assert history.plot().png


@each_engine
@pytest.mark.parametrize("options", [{"optimizer": "adam"}, {"momentum": 0.9, "bootstrap": True}])
def test_going_on_after_saving_equals_one_long_fit(ensemble, task, engine, options):
    task |= {"engine": engine, "shuffle": False, "batch_size": 8, **options}
    ensemble.bootstrap_rows(20)
    whole = copy.deepcopy(ensemble)
    wanted = whole.fit(**task, epochs=6)
    ensemble.fit(**task, epochs=3)
    ensemble.save("file.pt")
    loaded = Ensemble.load("file.pt", make())
    history = loaded.fit(**task, epochs=3)
    same(loaded, whole)
    same(loaded.member(1, best=True), whole.member(1, best=True))
    torch.testing.assert_close(history.loss, wanted.loss)


def test_a_file_of_format_1_opens():
    loaded = Ensemble.load(Path(__file__).with_name("format1.pt"), make())
    x = torch.eye(3)
    assert len(loaded) == 2 and loaded.history.epochs == 3
    score = mse_loss(loaded.member(1, best=True)(x), x[:, :2])
    assert score.item() == pytest.approx(loaded.history.best_loss[1].item(), rel=1e-5)


@each_engine
def test_a_file_of_format_1_goes_on_training_with_its_moments(engine):
    path, x = Path(__file__).with_name("format1.pt"), torch.eye(3)
    loaded, saved = Ensemble.load(path, make()), torch.load(path)["moments"]
    optimizer = torch.optim.Adam((alone := loaded.member(1)).parameters(), lr=0.01)
    for name, parameter in alone.named_parameters():
        optimizer.state[parameter] = {kind: saved[kind][name][1].double() for kind in saved}
    assert saved["step"]["0.weight"].all()
    mse_loss(alone(x), x[:, :2]).backward()
    optimizer.step()
    options = {"loss": mse_loss, "lr": 0.01, "optimizer": "adam", "engine": engine}
    assert loaded.fit(x, x[:, :2], epochs=1, **options).epochs == 4
    same(loaded.member(1), alone)


def test_files_that_cannot_be_loaded(ensemble):
    ensemble.save("good.pt")
    Path("cut.pt").write_bytes(Path("good.pt").read_bytes()[:500])
    torch.save({**torch.load("good.pt"), "version": 2}, "later.pt")
    for name, words in {"cut": "not a whole", "later": "later", "absent": "Cannot read"}.items():
        with pytest.raises(tc.ClinicError, match=words):
            Ensemble.load(f"{name}.pt", make())
    with pytest.raises(tc.ClinicError, match=r"0\.weight is \[4, 8, 3\]"):
        Ensemble.load("good.pt", make(5))


@each_engine
def test_a_member_that_diverges_harms_no_other(ensemble, task, engine):
    task |= {"engine": engine, "shuffle": False, "epochs": 12}
    calm = copy.deepcopy(ensemble)
    calm.fit(**task)
    with pytest.warns(UserWarning, match="diverged to NaN or infinity: 1"):
        history = ensemble.fit(**task | {"lr": [0.1, 1e30, 0.1, 0.1]})
    assert history.diverged == (1,) and "diverged" in repr(history) and history.plot().png
    same(ensemble.member(2), calm.member(2))
    mean, disagreement = ensemble.predict(task["x"], link=lambda z: z.softmax(1))
    others = calm(task["x"])[[0, 2, 3]].softmax(2)
    torch.testing.assert_close((mean, disagreement), (others.mean(0), others.std(0, correction=0)))


@pytest.mark.parametrize("engine", ["vmap", "loop"])
def test_an_interrupt_leaves_the_last_whole_epoch(ensemble, task, engine):
    calls, task = [], task | {"engine": engine, "shuffle": False, "batch_size": 4}
    twin = copy.deepcopy(ensemble)

    def interrupted(output, y):
        calls.append(1)
        if len(calls) == 63:
            raise KeyboardInterrupt
        return mse_loss(output, y)

    with pytest.raises(KeyboardInterrupt):
        ensemble.fit(**task | {"loss": interrupted}, epochs=99, momentum=0.5)
    assert 0 < ensemble.history.epochs < 99
    ensemble.fit(**task, epochs=1, momentum=0.5)
    twin.fit(**task, epochs=ensemble.history.epochs, momentum=0.5)
    same(ensemble, twin)


def test_members_go_in_and_come_out_independent(task, capsys):
    members = [make() for _ in range(50)]
    first, ensemble = copy.deepcopy(members[0]), Ensemble(members)
    ensemble.fit(**task, epochs=1, progress=True)
    assert "1/1" in capsys.readouterr().out
    same(members[0], first)
    taken = ensemble.member(0)
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in taken.parameters())
    nn.init.zeros_(taken[0].weight)
    assert ensemble.member(0)[0].weight.any()


def test_it_is_an_ordinary_module(task):
    members = [nn.Sequential(make(), nn.BatchNorm1d(2)) for _ in range(3)]
    ensemble = Ensemble(members)
    outputs = ensemble(task["x"])
    torch.testing.assert_close(outputs[1], members[1](task["x"]))
    same(ensemble.member(1), members[1])
    outputs.square().sum().backward()
    assert all(p.grad is not None for p in ensemble.parameters())
    ensemble.fit(**task, epochs=1)
    assert ensemble.float().member(0, best=True)(task["x"].float()).dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(20, 5)}, "number of features"),
        ({"x": torch.ones(20, 3, dtype=torch.float16)}, "dtypes"),
        ({"x": torch.full((20, 3), torch.nan)}, "training x holds NaN"),
        ({"x": torch.ones(19, 3)}, "19 rows"),
        ({"x": [[1.0]]}, "one tensor"),
        ({"validation": (torch.ones(2, 3), torch.full((2, 2), torch.inf))}, "validation y holds"),
        ({"y": torch.arange(20) // 9, "loss": cross_entropy, "validation": None}, "label 2"),
        ({"lr": [0.1, 0.2]}, "list of 4"),
        ({"lr": -1}, "0 or more"),
        ({"loss": nn.MSELoss}, "function of"),
        ({"loss": nn.MSELoss(reduction="none")}, "one number"),
        ({"optimizer": "lion"}, "adamw"),
        ({"optimizer": "adam", "momentum": 0.9}, "betas"),
        ({"engine": "jax"}, "auto"),
        ({"batch_size": 0}, "whole number"),
        ({"patience": 2, "validation": None}, "validation"),
    ],
)
def test_bad_input_changes_nothing(ensemble, task, change, words):
    before = copy.deepcopy(ensemble)
    with pytest.raises(tc.ClinicError, match=words):
        ensemble.fit(**{**task, "epochs": 1, "batch_size": 4, **change})
    same(ensemble, before)
    assert ensemble.history.epochs == 0


def test_bad_members(ensemble):
    for members in ([], make(), [make(), 3], [make(), make(5)], [nn.ReLU()], [nn.LazyLinear(1)]):
        with pytest.raises(tc.ClinicError):
            Ensemble(members)
    for arguments in ([4], [0.5], [0, True]):
        with pytest.raises(tc.ClinicError):
            ensemble.member(*arguments)


@pytest.mark.parametrize("path", ["~/file.pt", "n" * 247 + ".pt"], ids=["home", "long"])
def test_legal_paths(ensemble, path, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    ensemble.save(path)
    assert [file.name for file in tmp_path.iterdir()] == [Path(path).name]
    same(Ensemble.load(path, make()), ensemble)


def test_a_read_only_file_is_kept(ensemble):
    (path := Path("file.pt")).write_text("precious")
    path.chmod(0o444)
    with pytest.raises(tc.ClinicError, match="read-only"):
        ensemble.save(path)
    assert path.read_text() == "precious"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs links, and modes on folders")
@pytest.mark.parametrize("path", ["loop", "absent/file.pt", "n" * 300, "locked/file.pt", "a\0b"])
def test_paths_that_cannot_be_used(ensemble, path):
    Path("loop").symlink_to("loop")
    Path("locked").mkdir(0o000)
    if path.startswith("locked") and os.access("locked", os.W_OK):
        pytest.skip("this user may write anywhere")
    for use in (ensemble.save, lambda path: Ensemble.load(path, make())):
        with pytest.raises(tc.ClinicError, match="Check"):
            use(path)
