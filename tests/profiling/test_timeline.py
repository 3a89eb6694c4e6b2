import json
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import profile, record_function
from torch.utils.data import DataLoader

import torchclinic as tc

pytestmark = pytest.mark.slow  # each draws a figure


def span(name, start=0, length=5, pid=1, cat="cpu_op"):
    return {"ph": "X", "name": name, "cat": cat, "pid": pid, "ts": start, "dur": length}


def drawn(events=None, **options):
    if events:
        Path("trace.json").write_text(json.dumps(events))
    axes = tc.profiling.timeline("trace.json", **options).figure.axes[0]
    rows, keys = (
        [text.get_text().replace("\n", "") for text in texts]
        for texts in (axes.get_yticklabels(), axes.get_legend().get_texts())
    )
    return axes, rows, keys


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_and_marked_regions_get_rows(workers):
    with profile() as recording, record_function("everything"):
        for batch in DataLoader(torch.ones(6, 2), batch_size=2, num_workers=workers):
            with record_function("forward"):
                batch.sin()
    recording.export_chrome_trace("trace.json")
    axes, rows, keys = drawn()
    assert rows[1:] == ["DataLoader", "forward"] and "DataLoader" in keys
    # Three batches, and the call that found no more.
    assert [len(bars.get_paths()) for bars in axes.collections[len(keys) :: len(keys)]] == [4, 3]
    assert "everything" in drawn(highlight="everything")[1]


def test_a_trace_of_regions_alone_and_steps_that_share_a_row():
    steps = [span(f"ProfilerStep#{n}", 10 * n, cat="user_annotation") for n in range(30)]
    assert drawn([*steps, span("PyTorch Profiler", pid="Spans", cat="Trace")])[1] == [
        "1",
        "ProfilerStep",
    ]


@pytest.mark.parametrize(
    "pattern", ["x" * 50 + "{}", "{}" + "x" * 200, "x" * 99 + "{}" + "x" * 99, "model ({})"]
)
def test_long_names_keep_what_tells_them_apart(pattern):
    names = [pattern.format(word) for word in ("fp16", "fp32")]
    for number, name in enumerate(names):
        Path(f"{number}.json").write_text(json.dumps([span(name, length=9 - number)]))
    tc.profiling.merge_traces({names[0]: "0.json", names[1]: "1.json"}, "trace.json")
    axes, rows, keys = drawn()
    for first, second, *_ in (rows, keys):
        assert "fp16" in first and "fp32" in second
    assert axes.get_position().width > 0.3


def test_processes_of_one_name_and_traces_of_other_programs_get_rows_of_their_own():
    named = [{"ph": "M", "name": "process_name", "pid": n, "args": {"name": "py"}} for n in (1, 2)]
    events = [*named, span("a"), span("a", pid=2), span("b", pid=3, cat="v8")]
    assert drawn([*events, span("c", pid=4, cat="kernel")])[1] == [
        "py, process 1",
        "py, process 2",
        "3",
        "4, on the GPU",
    ]


def test_rows_that_do_not_fit_are_counted_and_the_loader_is_never_among_them():
    regions = [span(f"region {n}", n, cat="user_annotation") for n in range(10)]
    loader = span("enumerate(DataLoader)#Iter.__next__", length=0.01, cat="user_annotation")
    axes, rows, _ = drawn([span("a", 99), *regions, loader])
    assert rows[1] == "DataLoader" and "3 more rows" in axes.get_xlabel()


def test_without_matplotlib_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(tc.ClinicError, match="pip install matplotlib"):
        drawn([span("a")])
