import json
from pathlib import Path

import pytest
import torch
from torch.profiler import profile, record_function

import torchclinic as tc
from torchclinic.cli import main


@pytest.fixture
def profiles():
    x, made = torch.ones(3), []
    for name, work in {"a": lambda: x.sin().sin(), "b": lambda: x.sin() * x * x * x}.items():
        with profile(profile_memory=True) as recording, record_function(f"my::{name}"):
            work()
        recording.export_chrome_trace(f"{name}.json")
        made.append(recording)
    return made


def test_profiles_and_their_traces_give_the_same_difference(profiles):
    for before, after in (profiles, ("a.json", "b.json"), (profiles[0], "b.json")):
        found = tc.profiling.difference(before, after)
        assert str(found) == "3 more aten::mul (0 -> 3)\n1 fewer aten::sin (2 -> 1)"
        assert dict(found) == {"aten::mul": 3, "aten::sin": -1}
    whole = json.loads(json.dumps(found.to_dict()))
    assert whole["changes"] == dict(found) and whole["before"] == {"aten::sin": 2}
    assert whole["after"] == {"aten::sin": 1, "aten::mul": 3}
    assert not tc.profiling.difference(profiles[0], "a.json")
    with pytest.raises(tc.ClinicError, match="finished profile"):
        tc.profiling.difference(profile(), "a.json")


@pytest.mark.slow
def test_the_command_merges_and_the_timeline_draws_each_row(profiles):
    assert main(["trace", "merge", "a.json", "$cost^$=b.json", "-o", "out.json"]) == 0
    axes = tc.profiling.timeline("out.json", highlight="aten::mul").figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", r"\$cost^\$"]
    assert [len(bars.get_paths()) for bars in axes.collections] == [2, 0, 4, 3]
    legend = tc.profiling.timeline("a.json").figure.axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["aten::sin", "other"]


def test_the_command_overwrites_nothing_unasked_and_keeps_equal_names_apart(profiles, capsys):
    Path("out.json").write_text("earlier")
    arguments = ["trace", "merge", "a.json", "./a.json", "-o", "out.json"]
    assert main(arguments) == 2 and "--force" in capsys.readouterr().err
    assert main([*arguments, "--force"]) == 0
    events = json.loads(Path("out.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::sin" for event in events) == 4
