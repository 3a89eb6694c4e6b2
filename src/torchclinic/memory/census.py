"""Count what is alive after each run of a step, without keeping any of it alive."""

import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from torchclinic._core.compat.autograd import next_node_number, node_number
from torchclinic._core.garbage_collector import collector_paused
from torchclinic._core.snapshot import is_backup
from torchclinic._core.source_lines import Line, running_line
from torchclinic._core.tensors import has_values, storages_in, untransformed
from torchclinic.memory import graphs
from torchclinic.memory.tracking import CountingMode, Usage

Block = tuple[int, int]  # a storage's serial number and its bytes


@dataclass(frozen=True)
class Level:
    """The storages and the autograd nodes, by number, that the steps made and that are alive."""

    blocks: set[Block]
    nodes: set[int]

    @property
    def n_bytes(self) -> int:
        return bytes_of(self.blocks)


class Census(Usage):
    """A tracker that also knows which line made each storage.

    `cycles` has an entry for each step: the memory that it left in a cycle through a custom
    Function's `ctx`, by the Function's name and the attribute.
    """

    def __init__(self, older: list[Tensor]) -> None:
        super().__init__()
        self.cycles: list[dict[tuple[str, str], set[Block]]] = []
        self._older = older  # `total += loss` gives one of these a graph
        self._first_node = next_node_number()
        self._serials: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._lines: dict[int, Line | None] = {}

    def _count(self, storage: UntypedStorage) -> None:
        super()._count(storage)
        self._lines[self._block(storage)[0]] = running_line()

    def _block(self, storage: UntypedStorage) -> Block:
        return self._serials.setdefault(storage, next(self._counter)), storage.nbytes()

    def blocks(self, tensors: Iterable[Tensor | UntypedStorage | None]) -> set[Block]:
        storages = storages_in(list(tensors)).values()
        # `torch.compile` keeps fake tensors, which have no memory and may have symbolic sizes.
        real = (each for each in storages if each.device.type != "meta")
        return {self._block(each) for each in real if not is_backup(each)}

    def made(self, blocks: Iterable[Block]) -> set[Block]:
        """Those that an operator made during the steps."""
        return {block for block in blocks if block[0] in self._lines}

    def holds_any(self, wanted: Level, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None and node_number(tensor.grad_fn) in wanted.nodes:
            return True
        return not wanted.blocks.isdisjoint(self.blocks([tensor]))

    def saved_blocks(self, nodes: Iterable[Any]) -> set[Block]:
        return self.blocks(tensor for node in nodes for tensor in graphs.saved_by(node))

    def run(self, step: Callable[[], object]) -> None:
        first_node = next_node_number()
        with collector_paused():
            with CountingMode(self, None):
                step()
            self.cycles.append(self._cycles(first_node))
        gc.collect()

    def _cycles(self, since: int) -> dict[tuple[str, str], set[Block]]:
        found: dict[tuple[str, str], set[Block]] = {}
        for ctx in _live(BackwardCFunction):
            for attribute, outputs in graphs.own_outputs(ctx, since).items():
                held = self.blocks(outputs) | self.saved_blocks(graphs.nodes_behind(outputs))
                place = type(ctx).__name__.removesuffix("Backward"), attribute
                found.setdefault(place, set()).update(self.made(held))
        return found

    def level(self) -> Level:
        """Python's own list of new objects adds the tensors that no operator made."""
        tensors = live_tensors()
        storages = [reference() for _, reference in list(self._live.values())]
        nodes = graphs.nodes_behind([*tensors, *self._older], self._first_node)
        return Level(self.blocks([*tensors, *storages]), set(map(node_number, nodes)))

    def line_of(self, blocks: Iterable[Block]) -> Line | None:
        """The line that made the most of these bytes."""
        made: Counter[Line] = Counter()
        for serial, n_bytes in sorted(blocks):
            if line := self._lines.get(serial):
                made[line] += n_bytes
        return made.most_common(1)[0][0] if made else None


def bytes_of(blocks: Iterable[Block]) -> int:
    return sum(n_bytes for _, n_bytes in blocks)


def live_tensors() -> list[Tensor]:
    return [untransformed(tensor) for tensor in _live(Tensor) if has_values(tensor)]


def _live(base: type) -> Iterator[Any]:
    """A process has millions of objects, so no Python code runs for each."""
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, base)}
    return itertools.compress(everything, map(kinds.__contains__, map(type, everything)))


@contextmanager
def fresh_census() -> Iterator[Census]:
    """Older objects are hidden from the collector meanwhile, which makes each count quick."""
    census = Census(live_tensors())
    gc.freeze()
    try:
        yield census
    finally:
        gc.unfreeze()
