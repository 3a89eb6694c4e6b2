"""Tell warm-up from steady growth, and say what holds the memory."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torchclinic._calling import check_count, check_step
from torchclinic._snapshot import restoring
from torchclinic._text import format_bytes
from torchclinic.memory import holders
from torchclinic.memory.growth import Growth, Ledger, Level, fresh_ledger
from torchclinic.report import Finding, Report

_MOST_HOLDERS = 5
_LBFGS_HISTORY = ("['old_dirs']", "['old_stps']", "['ro']", "['al']")


def find_leak(
    step: Callable[[], object], *, model: Any = None, optimizer: Any = None, steps: int = 12
) -> Report:
    """Run `step()` several times, and name whatever keeps more memory after each.

    The first third of the steps is warm-up. A leak costs a few more steps, to find its holder. The
    model, the optimizer (either may be a list) and the random state are restored.

    >>> import torch
    >>> kept = []
    >>> find_leak(lambda: kept.append(torch.ones(256))).findings[0].names
    ('kept',)
    """
    check_step(step)
    check_count("steps", steps, 6)
    with restoring(model, optimizer):
        findings = search(step, steps, {"model": model, "optimizer": optimizer})
    return Report(findings, title="Leak search")


def search(step: Callable[[], object], steps: int, given: dict[str, Any]) -> list[Finding]:
    """`given` are further objects to look in, by name. Nothing is restored."""
    window = steps // 3
    with fresh_ledger() as ledger:
        levels = []
        for _ in range(steps):
            ledger.run(step)
            levels.append(ledger.level())
        steady = levels[-2 * window - 1 :]
        if not _keeps_growing(steady, window):
            return []
        for wide in (False, True):

            def roots(wide: bool = wide) -> list[holders.Edge]:
                arguments = [("argument", name, value) for name, value in given.items()]
                return [
                    *holders.own_variables(step),
                    *arguments,
                    *holders.loaded_modules(wide=wide),
                ]

            if found := ledger.growth(step, roots, window, wide=wide):
                return _findings(found)
        return [_unnamed(steady, ledger)]


def _keeps_growing(levels: Sequence[Level], window: int) -> bool:
    """Bytes alone prove little, as batches vary in size, unless they never once fall."""
    marks = list(pairwise(levels[::window]))
    never_falls = all(first.n_bytes <= second.n_bytes for first, second in pairwise(levels))
    return (
        all(first.storages < second.storages for first, second in marks)
        or all(first.nodes < second.nodes for first, second in marks)
        or (never_falls and all(first.n_bytes < second.n_bytes for first, second in marks))
    )


def _findings(found: list[Growth]) -> list[Finding]:
    findings = list(map(_finding, found))
    findings.sort(key=lambda finding: finding.severity != "error")
    if len(findings) <= _MOST_HOLDERS:
        return findings
    rest = findings[_MOST_HOLDERS:]
    names = tuple(name for finding in rest for name in finding.names)
    more = Finding("leak-others", rest[0].severity, "These holders grow too.", rest[0].fix, names)
    return [*findings[:_MOST_HOLDERS], more]


def _finding(growth: Growth) -> Finding:
    place, size = growth.place, format_bytes(growth.n_bytes)
    is_whole = place.name.isidentifier()
    holder = f"The {place.kind} `{place.name}`" if is_whole else f"`{place.name}`"
    if place.hook:
        holder += f", which the hook `{place.hook}` uses,"
    made = f" The tensors come from {growth.line}." if growth.line else ""
    names = (place.name, place.hook) if place.hook else (place.name,)
    detach = (
        "Keep `loss.item()` or `tensor.detach()`, not the tensor itself. Run validation under "
        "`torch.no_grad()`."
    )

    if place.limit is not None:
        message = f"{holder} grows by {size} a step, but stops at {place.limit:,} entries.{made}"
        return Finding("bounded-growth", "warning", message, "Check that so many fit.", names)
    if place.name.endswith(_LBFGS_HISTORY):
        message = f"{holder} grows by {size} a step, but LBFGS stops at its `history_size`."
        return Finding("bounded-growth", "warning", message, "Check that so many fit.", names)
    if place.hook or "_hooks" in place.name:
        detach = "Call `handle.remove()` when the hook has done its work, or keep only the latest."
    if growth.saved_bytes > 0:
        message = (
            f"{holder} keeps {size} more after every step. Its tensors are attached to their "
            f"autograd graphs, which hold {format_bytes(growth.saved_bytes)} of that for a "
            f"`backward()` to come.{made}"
        )
        return Finding("leak-graph", "error", message, detach, names)
    if growth.nodes > 0 and growth.only_scalars:
        message = (
            f"{holder} keeps {growth.nodes:,.0f} more autograd nodes after every step. They hold "
            f"no activations, so the card does not fill, but host memory grows without end.{made}"
        )
        return Finding("leak-graph-nodes", "error", message, detach, names)
    if growth.only_scalars:
        message = f"{holder} keeps one-number tensors, {size} a step. That is slow to matter.{made}"
        return Finding("scalars-kept", "warning", message, "Keep `tensor.item()` instead.", names)
    fix = "Keep a summary or only the latest, empty it regularly, or write the tensors to disk."
    if growth.through_views:
        fix = f"A slice keeps the whole tensor that it was cut from, so `.clone()` it. {fix}"
    message = f"{holder} keeps {size} more after every step.{made}"
    return Finding("leak-tensors", "error", message, detach if place.hook else fix, names)


def _unnamed(levels: Sequence[Level], ledger: Ledger) -> Finding:
    first, last, steps = levels[0], levels[-1], len(levels) - 1
    line = ledger.busiest_line()
    return Finding(
        "leak-unknown-holder",
        "error",
        f"Every step leaves {format_bytes((last.n_bytes - first.n_bytes) / steps)} and "
        f"{(last.nodes - first.nodes) / steps:,.0f} autograd nodes behind, but no variable that "
        f"can be seen from here holds them.{f' Most live bytes come from {line}.' if line else ''}",
        "Look at other threads, and at C++ extensions that are handed these tensors.",
    )
