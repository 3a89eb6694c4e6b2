import gzip
import json
import os
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

import torchclinic as tc
from torchclinic.cli import main


def events(start=1000):
    return [
        {"ph": "M", "name": "process_name", "pid": 7, "ts": 0, "args": {"name": "python"}},
        {"ph": "X", "name": "work", "pid": 7, "tid": 7, "ts": start, "dur": 5},
        {"ph": "s", "name": "flow", "pid": 7, "tid": 7, "ts": start + 1, "id": 1},
        {"ph": "f", "name": "flow", "pid": 7, "tid": 7, "ts": start + 3, "id": 1},
    ]


def merge(out="out.json", **contents):
    for label, content in contents.items():
        Path(f"{label}.json").write_bytes(content)
    return tc.profiling.merge_traces({label: f"{label}.json" for label in contents}, out)


def encoded(value, encoding="utf-8"):
    return json.dumps(value).encode(encoding)


def rows(merged):
    return {e["args"]["name"]: e["pid"] for e in merged if e["name"] == "process_name"}


def test_every_form_gets_its_own_aligned_row_and_flows():
    forms = {
        "list": encoded([*events(), {}]),
        "object": encoded({"traceEvents": events(1_790_000_000_000_000_001)}),
        "gzipped": gzip.compress(encoded(events(5.5))),
        "bom": encoded(events(), "utf-8-sig"),
        "utf16": encoded(events(), "utf-16"),
        "text_times": encoded(
            [{**event, "ts": str(event["ts"]), "dur": "5"} for event in events()]
        ),
    }
    merged = json.loads(merge(**forms).read_text())["traceEvents"]
    assert list(rows(merged)) == list(forms) and len(set(rows(merged).values())) == len(forms)
    for pid in rows(merged).values():
        own = [event for event in merged if event["pid"] == pid and event["ph"] != "M"]
        assert [event["ts"] for event in own] == [0, 1, 3] and own[1]["id"] == own[2]["id"]
        assert own[0]["dur"] == 5
    assert len({event["id"] for event in merged if "id" in event}) == len(forms)


def test_real_traces_keep_every_operator():
    for name in ("a", "b"):
        with profile() as recording:
            torch.ones(3).sin()
        recording.export_chrome_trace(f"{name}.json")
    out = tc.profiling.merge_traces({'<"é">': "a.json", "b": "b.json"}, "out.json.gz")
    merged = json.loads(gzip.decompress(out.read_bytes()))["traceEvents"]
    labels = {pid: name for name, pid in rows(merged).items()}
    owners = [labels[event["pid"]].split()[0] for event in merged if event["name"] == "aten::sin"]
    assert owners == ['<"é">', "b"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        encoded(events())[:-20],
        gzip.compress(encoded(events()))[:-20],
        b"\x80\x02binary",
        b"[" * 100_000,
        encoded({"accuracy": 0.9}),
        encoded([1, 2]),
        encoded([{"name": "no phase"}]),
        encoded([]),
        encoded([{"ph": "X", "ts": None}]),
        encoded([{"ph": "X", "ts": float("nan")}]),
    ],
    ids=range(11),
)
def test_a_bad_trace_is_named_and_nothing_changes(content):
    Path("out.json").write_text("earlier")
    with pytest.raises(tc.ClinicError, match=r"bad\.json"):
        merge(good=encoded(events()), bad=content)
    assert Path("out.json").read_text() == "earlier" and len(list(Path().iterdir())) == 3


def test_bad_paths():
    with pytest.raises(tc.ClinicError, match=r"Cannot read absent\.json"):
        tc.profiling.merge_traces({"a": "absent.json"}, "out.json")
    with pytest.raises(tc.ClinicError, match="one of the traces"):
        merge("a.json", a=encoded(events()))
    with pytest.raises(tc.ClinicError, match="Cannot write"):
        merge("absent/out.json", a=encoded(events()))
    with pytest.raises(tc.ClinicError, match="not a path"):
        tc.profiling.merge_traces({"a": profile()}, "out.json")
    with pytest.raises(tc.ClinicError, match="dictionary"):
        tc.profiling.merge_traces(["a.json"], "out.json")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_size_is_limited_once_unpacked(pack):
    Path("big.json").write_bytes(pack(encoded(events() * 100)))
    with pytest.raises(tc.ClinicError, match=r"more than 2\.0 KiB"):
        tc.profiling.merge_traces({"big": "big.json"}, "out.json", max_bytes=2048)


READERS = {
    "merge": lambda path: tc.profiling.merge_traces({"a": path}, "out.json"),
    "timeline": tc.profiling.timeline,
    "difference": lambda path: tc.profiling.difference(path, path),
}


@pytest.mark.skipif(os.name == "nt", reason="links and escape codes in names need POSIX")
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_awkward_paths_are_read_or_refused_as_text(read, monkeypatch):
    name = "t" * 250
    Path(name).write_bytes(encoded([{**events()[1], "cat": "cpu_op"}]))
    monkeypatch.setenv("HOME", os.getcwd())
    read(f"~/{name}")

    Path("\x1b[2J").symlink_to("\x1b[2J")
    for path, words in {"\x1b[2J": r"\\x1b\[2J \(Too many", ".": "directory", "\0": "null"}.items():
        with pytest.raises(tc.ClinicError, match=words):
            read(path)

    def denied(*args):  # root may read anything, whatever the mode
        raise PermissionError(13, "Permission denied")

    with pytest.raises(tc.ClinicError, match="you may read it"), monkeypatch.context() as patch:
        patch.setattr(Path, "open", denied)
        read(name)


@pytest.mark.skipif(os.name == "nt", reason="links and escape codes in names need POSIX")
def test_the_command_takes_awkward_paths(monkeypatch, capsys):
    monkeypatch.setenv("HOME", os.getcwd())
    Path("lr=1.json").write_bytes(encoded(events()))
    assert main(["trace", "merge", "~/lr=1.json", "-o", "~/\x1b[2J.json"]) == 0
    assert list(rows(json.loads(Path("\x1b[2J.json").read_text())["traceEvents"])) == ["lr=1"]
    Path("loop").symlink_to("loop")
    assert main(["trace", "merge", "lr=1.json", "-o", "loop", "--force"]) == 2
    assert "\x1b" not in "".join(capsys.readouterr())
