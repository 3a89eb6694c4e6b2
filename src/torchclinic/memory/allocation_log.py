"""Record a step's allocations in order, each under the part of training that it belongs to."""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from torchclinic._core.tensors import storages_in
from torchclinic.memory.tracking import Usage

PARTS = ("parameters", "gradients", "optimizer state", "activations", "update scratch")


class AllocationLog(Usage):
    """Every allocation and release in order. A block's part can be corrected once it is known."""

    def __init__(self) -> None:
        super().__init__()
        self.part = "parameters"
        self.phases: dict[str, int] = {}
        self._events: list[tuple[int, int]] = []
        self._parts: list[str] = []
        self._blocks: dict[int, int] = {}

    def _count(self, storage: UntypedStorage) -> None:
        if growth := self._growth(storage):
            block = self._blocks.setdefault(id(storage), len(self._parts))
            self._parts.append(self.part)
            self._events.append((block, growth))
        super()._count(storage)

    def _forget(self, key: int, _reference: object) -> None:
        if key in self._blocks:
            self._events.append((self._blocks.pop(key), -self._live[key][0]))
        super()._forget(key, _reference)

    def label(self, tensors: Iterable[Tensor | None], part: str) -> None:
        for key in storages_in(list(tensors)).keys() & self._blocks.keys():
            self._parts[self._blocks[key]] = part

    def borrow(self, n_bytes: int) -> None:
        """Memory that an operator takes and gives back before it returns."""
        self._events += [(len(self._parts), n_bytes), (len(self._parts), -n_bytes)]
        self._parts.append(self.part)

    def begin(self, phase: str, part: str) -> None:
        self.phases[phase], self.part = len(self._events), part

    def later_step(self) -> tuple[dict[str, list[int]], dict[str, int]]:
        """The bytes of each part after each event of a step, and where its phases start.

        Every step after the first starts with the optimizer's state in place, so that is put first.
        """
        start, now = self.phases["forward"], dict.fromkeys(PARTS, 0)
        now["optimizer state"] = sum(
            change for block, change in self._events if self._parts[block] == "optimizer state"
        )
        timeline: dict[str, list[int]] = {part: [] for part in PARTS}
        for index, (block, change) in enumerate(self._events):
            if self._parts[block] != "optimizer state":
                now[self._parts[block]] += change
            if index >= start - 1:
                for part in PARTS:
                    timeline[part].append(now[part])
        return timeline, {phase: index - start for phase, index in self.phases.items()}
