"""Sort a trace's events into the labelled rows of a timeline."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torchclinic.profiling.traces import Event

LOADER = "DataLoader"
_OPERATORS, _REGION, _PROFILERS_OWN = ("cpu_op", "kernel"), "user_annotation", ("Trace", "overhead")


@dataclass(frozen=True)
class Row:
    """A process's operators, or all the times that it was in one `record_function` region."""

    label: str
    events: list[Event]
    is_region: bool = False


def rows_of(events: list[Event], highlight: Sequence[str]) -> list[list[Row]]:
    """For each process, its operators and then its regions, the most telling first."""
    by_process = defaultdict(list)
    for event in events:
        is_span = event["ph"] == "X" and isinstance(event.get("dur"), int | float)
        if is_span and math.isfinite(event["dur"]) and event.get("cat") not in _PROFILERS_OWN:
            by_process[str(event.get("pid"))].append(event)
    labels = _labels(events, by_process)
    processes = []
    for pid, spans in by_process.items():
        marked = [event for event in spans if event.get("cat") == _REGION]
        operators = [event for event in spans if event.get("cat") in _OPERATORS]
        work = operators or [event for event in spans if event.get("cat") != _REGION]
        processes.append([Row(labels[pid], work), *_regions(marked, work, highlight)])
    return processes


def is_named(event: Event, name: str) -> bool:
    return name == event.get("name") or (event.get("cat") == _REGION and name == _region(event))


def _region(event: Event) -> str:
    name = str(event.get("name"))
    if name.startswith("enumerate(DataLoader)"):
        return LOADER
    # torch numbers each step, and writes "Optimizer.step#Adam.step" for "Adam.step".
    return re.sub(r"(?<=^ProfilerStep)#\d+$|^Optimizer\.\w+#", "", name)


def _regions(marked: list[Event], work: list[Event], highlight: Sequence[str]) -> list[Row]:
    by_name = defaultdict(list)
    for event in marked:
        by_name[_region(event)].append(event)

    def is_wanted(row: Row) -> bool:
        return row.label == LOADER or any(is_named(e, n) for e in row.events for n in highlight)

    def spans_it_all(row: Row) -> bool:
        start, length = row.events[0]["ts"], row.events[0]["dur"]
        return bool(work) and all(0 <= event["ts"] - start <= length for event in work + marked)

    rows = [Row(name, own, is_region=True) for name, own in by_name.items()]
    return sorted(
        (row for row in rows if is_wanted(row) or not spans_it_all(row)),
        key=lambda row: (not is_wanted(row), -sum(event["dur"] for event in row.events)),
    )


def _labels(events: list[Event], by_process: dict[str, list[Event]]) -> dict[str, str]:
    """`merge_traces` adds the program's name in brackets. It stays only to tell two rows apart."""
    names = {
        str(event.get("pid")): str(event["args"].get("name"))
        for event in events
        if event.get("name") == "process_name" and isinstance(event.get("args"), dict)
    }
    choices = {}
    for pid, spans in by_process.items():
        name = names.get(pid, pid)
        where = ", on the GPU" if any(event.get("cat") == "kernel" for event in spans) else ""
        brief = name.rpartition(" (")[0] or name
        choices[pid] = [brief + where, name + where, f"{name}{where}, process {pid}"]
    uses = Counter(label for labels in choices.values() for label in set(labels))
    return {
        pid: next((label for label in labels if uses[label] == 1), labels[-1])
        for pid, labels in choices.items()
    }
