"""Measure what a repeated step leaves behind: in all, and under each of the reader's names."""

import gc
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from torchclinic._origins import Line, running_line
from torchclinic._tensors import has_values
from torchclinic.memory import graphs, holders
from torchclinic.memory.tracking import Usage, Watcher, storages_in

Block = tuple[int, int]  # a storage's serial number and its bytes, which do not keep it alive


@dataclass(frozen=True)
class Level:
    """How much is alive after one step."""

    n_bytes: int
    storages: int
    nodes: int


@dataclass
class _Holding:
    direct: set[Block] = field(default_factory=set)
    saved: set[Block] = field(default_factory=set)
    nodes: int = 0
    views: set[Block] = field(default_factory=set)


@dataclass(frozen=True)
class Growth:
    """What one holder gains in a step. `saved_bytes` is the part that autograd graphs keep."""

    place: holders.Place
    n_bytes: float
    saved_bytes: float
    nodes: float
    only_scalars: bool
    through_views: bool
    line: Line | None


class Ledger(Usage):
    """A tracker that also knows which line made each storage."""

    def __init__(self) -> None:
        super().__init__()
        self.first_node = graphs.next_node_number()
        self._serials: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._lines: dict[int, Line | None] = {}

    def _count(self, storage: UntypedStorage) -> None:
        super()._count(storage)
        self._lines[self._block(storage)[0]] = running_line()

    def _block(self, storage: UntypedStorage) -> Block:
        return self._serials.setdefault(storage, next(self._counter)), storage.nbytes()

    def _blocks(self, tensors: Iterable[Tensor | UntypedStorage | None]) -> set[Block]:
        storages = storages_in(list(tensors)).values()
        # `torch.compile` keeps fake tensors, which have no memory and may have symbolic sizes.
        return {self._block(storage) for storage in storages if storage.device.type != "meta"}

    def run(self, step: Callable[[], object]) -> None:
        with Watcher(self, None):
            step()
        gc.collect()

    def level(self) -> Level:
        """Python's own list of new objects adds the tensors that no operator made."""
        tensors = live_tensors()
        storages = [reference() for _, reference in list(self._live.values())]
        blocks = self._blocks([*tensors, *storages])
        nodes = graphs.nodes_behind(tensors, self.first_node)
        return Level(sum(n_bytes for _, n_bytes in blocks), len(blocks), len(nodes))

    def busiest_line(self) -> Line | None:
        storages = storages_in([reference() for _, reference in list(self._live.values())])
        return self._line_of(map(self._block, storages.values()))

    def _line_of(self, blocks: Iterable[Block]) -> Line | None:
        made: Counter[Line] = Counter()
        for serial, n_bytes in sorted(blocks):
            if line := self._lines.get(serial):
                made[line] += n_bytes
        return made.most_common(1)[0][0] if made else None

    def growth(
        self,
        step: Callable[[], object],
        roots: Callable[[], list[holders.Edge]],
        steps: int,
        *,
        wide: bool,
    ) -> list[Growth]:
        """Compare what each name holds before and after some more steps."""
        tree = holders.Place()
        before = self._holdings(holders.walk(roots(), tree, grow=True, wide=wide))
        for _ in range(steps):
            self.run(step)
        after = self._holdings(holders.walk(roots(), tree, grow=False, wide=wide))
        old, new = (
            {b for h in side.values() for b in h.direct | h.saved} for side in (before, after)
        )

        def rate(gained: set[Block], lost: set[Block]) -> float:
            return (sum(n for _, n in gained - old) - sum(n for _, n in lost - new)) / steps

        found = []
        for place, now in after.items():
            then = before.get(place, _Holding())
            gained = now.direct - old
            growth = Growth(
                place,
                n_bytes=rate(now.direct | now.saved, then.direct | then.saved),
                saved_bytes=rate(now.saved - now.direct, then.saved - then.direct),
                nodes=(now.nodes - then.nodes) / steps,
                only_scalars=all(n_bytes <= 8 for _, n_bytes in gained),
                through_views=bool(now.views - old),
                line=self._line_of(gained),
            )
            if growth.n_bytes > 0 or growth.nodes > 0:
                found.append(growth)
        return sorted(found, key=lambda growth: (-growth.n_bytes, -growth.nodes))

    def _holdings(
        self, walked: Iterator[tuple[holders.Place, Tensor]]
    ) -> dict[holders.Place, _Holding]:
        tensors: dict[holders.Place, list[Tensor]] = defaultdict(list)
        for place, tensor in walked:
            if has_values(tensor):
                tensors[place].append(tensor)
        found = {}
        for place, own in tensors.items():
            nodes = graphs.nodes_behind(own, self.first_node)
            saved = self._blocks(tensor for node in nodes for tensor in graphs.saved_by(node))
            views = {
                block
                for tensor in own
                for block in self._blocks([tensor])
                if block[1] >= 2 * tensor.numel() * tensor.element_size()
            }
            found[place] = _Holding(self._blocks(own), saved, len(nodes), views)
        return found


def live_tensors() -> list[Tensor]:
    return [
        each for each in gc.get_objects() if issubclass(type(each), Tensor) and has_values(each)
    ]


@contextmanager
def fresh_ledger() -> Iterator[Ledger]:
    """Older objects are hidden from the collector meanwhile, which makes each census quick."""
    gc.collect()
    gc.freeze()
    try:
        yield Ledger()
    finally:
        gc.unfreeze()
