"""Draw a trace in a notebook."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchclinic._text import printable
from torchclinic.profiling.traces import Event, PathLike, read_events
from torchclinic.report import ClinicError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from torchclinic._figures import Picture

_MOST_ROWS = 24


def timeline(trace: PathLike, *, highlight: str | Sequence[str] = ()) -> "Picture":
    """A row of operators for each process in a trace, such as one from `merge_traces`.

    Up to five operators in `highlight` get a colour. By default they are the three that take the
    longest. End a notebook cell with the result, or write its `png` to a file.
    """
    from torchclinic._figures import picture  # matplotlib loads slowly

    if not isinstance(trace, str | os.PathLike):
        raise ClinicError(
            "Give the path of a trace: `profiler.export_chrome_trace(path)` writes one."
        )
    rows = _rows(read_events(Path(trace)))
    if not rows:
        raise ClinicError(f'{trace} has no complete ("X") events to draw. Use a trace viewer.')
    names = [highlight] if isinstance(highlight, str) else list(highlight or ())
    return picture(_draw)(rows[:_MOST_ROWS], names[:5] or _longest(rows))


def _rows(events: list[Event]) -> list[tuple[str, list[Event]]]:
    labels = {
        str(event.get("pid")): str(event["args"].get("name"))
        for event in events
        if event.get("name") == "process_name" and isinstance(event.get("args"), dict)
    }
    spans = [e for e in events if e["ph"] == "X" and isinstance(e.get("dur"), int | float)]
    operators = [event for event in spans if event.get("cat") in ("cpu_op", "kernel")]
    by_process = defaultdict(list)
    for event in operators or spans:
        by_process[str(event.get("pid"))].append(event)
    return [
        (labels.get(pid, pid).rpartition(" (")[0] or labels.get(pid, pid), own)
        if own[0].get("cat") != "kernel"
        else (f"{labels.get(pid, pid).rpartition(' (')[0] or 'trace'}, on the GPU", own)
        for pid, own in by_process.items()
    ]


def _longest(rows: list[tuple[str, list[Event]]]) -> list[str]:
    """Of the outermost operators: those nested in them would only repeat their time."""
    totals: Counter[str] = Counter()
    for _, events in rows:
        busy_until: dict[str, float] = {}
        for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
            if event["ts"] >= busy_until.get(thread := str(event.get("tid")), event["ts"]):
                busy_until[thread] = event["ts"] + event["dur"]
                totals[str(event.get("name"))] += event["dur"]
    return [name for name, _ in totals.most_common(3)]


def _draw(rows: list[tuple[str, list[Event]]], names: list[str]) -> tuple["Figure", str]:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    from torchclinic._figures import GREEN, INK, ORANGE, PALE, RED, SKY, WIDTH

    def plain(text: str) -> str:
        return printable(text[:40]).replace("$", r"\$")

    figure = Figure(figsize=(WIDTH, 1.4 + 0.45 * len(rows)))
    axes = figure.subplots()
    colours = dict(zip(names, (SKY, RED, GREEN, ORANGE, INK), strict=False))
    start = min(event["ts"] for _, events in rows for event in events)
    for row, (_, events) in enumerate(rows):
        # Everything in grey first, so that a named operator covers those nested in it.
        for name, colour in [(None, PALE), *colours.items()]:
            own = [event for event in events if name in (None, event.get("name"))]
            spans = [((event["ts"] - start) / 1e3, event["dur"] / 1e3) for event in own]
            axes.broken_barh(spans, (row - 0.35, 0.7), facecolor=colour)
    axes.set_yticks(range(len(rows)), [plain(label) for label, _ in rows])
    axes.invert_yaxis()
    axes.set(title="Operators, in the order that they ran", xlabel="milliseconds")
    legend = [
        Patch(color=colour, label=plain(n)) for n, colour in {**colours, "other": PALE}.items()
    ]
    axes.legend(handles=legend, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, printable(
        f"A timeline of operators for: {'; '.join(label for label, _ in rows)}."
    )
