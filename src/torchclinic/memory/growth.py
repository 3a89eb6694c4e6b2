"""Find the names under which memory grows from step to step, and tell each leak once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchclinic._core.compat.autograd import node_number
from torchclinic._core.garbage_collector import collector_paused
from torchclinic._core.references import Edge
from torchclinic._core.source_lines import Line
from torchclinic.memory import graphs, holders
from torchclinic.memory.census import Block, Census, Level, bytes_of
from torchclinic.memory.holders import Place, Survey


@dataclass
class _Holding:
    """What one name holds at one time. Nodes go by their numbers."""

    direct: set[Block] = field(default_factory=set)
    blocks: set[Block] = field(default_factory=set)  # with those that its graphs have saved
    views: set[Block] = field(default_factory=set)
    nodes: set[int] = field(default_factory=set)
    heads: set[int] = field(default_factory=set)  # the tensors' own nodes

    def add(self, other: "_Holding") -> None:
        for name, members in vars(self).items():
            members |= vars(other)[name]

    def without(self, other: "_Holding") -> "_Holding":
        blocks, nodes = self.blocks - other.blocks, self.nodes - other.nodes
        return _Holding(self.direct & blocks, blocks, self.views & blocks, nodes, self.heads)


# The same name's holdings before some steps, half-way through them, and after them.
_Course = Sequence[_Holding]


@dataclass
class Growth:
    """What one holder gains in a step. `saved_bytes` is the part that autograd graphs keep.

    `places` are several where one line feeds them alike. `sharers` hold the same memory.
    """

    places: list[Place]
    n_bytes: float
    saved_bytes: float
    nodes: float
    only_scalars: bool
    through_views: bool
    line: Line | None
    sharers: list[Place] = field(default_factory=list)

    @property
    def place(self) -> Place:
        """The innermost name that has all the places in it."""
        shared = set.intersection(*(set(place.outwards()) for place in self.places))
        around = (outer for outer in self.places[0].outwards() if outer in shared and outer.name)
        return next(around, self.places[0])


@dataclass(frozen=True)
class Comparison:
    """`strays` is what was gained and no name leads to, if that grows too."""

    growths: list[Growth]
    strays: Level | None
    survey: Survey


def compare(
    census: Census, step: Callable[[], object], roots: Callable[[], list[Edge]], steps: int
) -> Comparison:
    """Compare what each name holds before, during and after some more steps."""
    tree, holdings, strays = Place(), [], []
    for count in (0, steps // 2, steps - steps // 2):
        survey = Survey()  # the last one would keep alive what the steps let go of
        for _ in range(count):
            census.run(step)
        level = census.level()
        with collector_paused():
            survey = holders.survey(roots(), tree)
        holdings.append({place: _holding(census, own) for place, own in survey.tensors.items()})
        strays.append(_unheld(level, holdings[-1]))

    # What a queue or a cache has dropped is set against what it has gained.
    courses: dict[Place, _Course] = {}
    for time, held in enumerate(holdings):
        for place, holding in held.items():
            heir = next((each for each in place.outwards() if each in survey.objects), place)
            courses.setdefault(heir, [_Holding() for _ in holdings])[time].add(holding)
    older = _Holding()
    for holding in holdings[0].values():
        older.add(holding)
    growths = _merged(_each_once(census, courses, older, steps))
    growths.sort(key=lambda growth: (-growth.n_bytes, -growth.nodes))
    gained = strays[-1].without(strays[0])
    return Comparison(
        growths, Level(gained.blocks, gained.nodes) if _grows(strays) else None, survey
    )


def _holding(census: Census, tensors: list[Tensor]) -> _Holding:
    nodes, found = graphs.nodes_behind(tensors), _Holding()
    for tensor in tensors:
        blocks = census.blocks([tensor])
        found.direct |= blocks
        found.views |= {b for b in blocks if b[1] >= 2 * tensor.numel() * tensor.element_size()}
    found.blocks = found.direct | census.saved_blocks(nodes)
    found.nodes = set(map(node_number, nodes))
    found.heads = {node_number(each.grad_fn) for each in tensors if each.grad_fn is not None}
    return found


def _unheld(level: Level, holdings: dict[Place, _Holding]) -> _Holding:
    found = _Holding(blocks=set(level.blocks), nodes=set(level.nodes))
    for holding in holdings.values():
        found.blocks -= holding.blocks
        found.nodes -= holding.nodes
    return found


def _grows(course: _Course) -> bool:
    if _rises(*(each.blocks for each in course)) or _rises(*(each.nodes for each in course)):
        return True
    # As with `torch.cat`: no more tensors, but each is replaced by a larger one.
    first, middle, last = (each.blocks for each in course)
    return bytes_of(first) < bytes_of(middle) < bytes_of(last) and not (middle - first) & last


def _rises(first: set[Any], middle: set[Any], last: set[Any]) -> bool:
    """Where things also leave, their number varies by chance, so it must rise both times."""
    return first < last or len(first) < len(middle) < len(last)


def _is_carried(course: _Course) -> bool:
    """Whether the name's tensors are computed from its earlier ones, as a hidden state is."""
    return bool(course[0].heads & (course[-1].nodes - course[-1].heads))


def _gained(course: _Course) -> int:
    return len(course[-1].direct) - len(course[0].direct)


def _unshared(census: Census, course: _Course, older: _Holding) -> _Course:
    """Without what other names had already, as with views of the data set, or saved weights.

    What the steps made and keep handing over, as from a short queue to an archive, does count.
    """
    first, middle, last = (census.made(each.direct) for each in course)
    own = course[0].blocks | (last if len(first) < len(middle) < len(last) else set())
    return [
        each.without(
            _Holding(
                blocks=(each.blocks & older.blocks) - own,
                nodes=(each.nodes & older.nodes) - course[0].nodes,
            )
        )
        for each in course
    ]


def _each_once(
    census: Census, courses: dict[Place, _Course], older: _Holding, steps: int
) -> list[Growth]:
    """A graph that grows is behind many names. It is charged to the one that makes it grow."""
    growing = [
        (place, _unshared(census, course, older))
        for place, course in courses.items()
        if _grows(course) and (_is_carried(course) or not place.is_full)
    ]
    growing.sort(key=lambda pair: (-_gained(pair[1]), not _is_carried(pair[1])))
    charged = [_Holding() for _ in range(3)]
    found: list[tuple[Growth, _Holding]] = []
    for place, course in growing:
        own = [holding.without(taken) for holding, taken in zip(course, charged, strict=True)]
        if _grows(own):
            if (fresh := course[-1].without(course[0])).blocks or fresh.nodes:
                found.append((_growth(census, place, own, fresh, steps), fresh))
                for taken, holding in zip(charged, course, strict=True):
                    taken.add(holding)
        elif _gained(course) > 0 or _is_carried(course):
            for growth, fresh in found:
                if fresh.blocks & course[-1].blocks or fresh.nodes & course[-1].nodes:
                    growth.sharers.append(place)
                    break
    return [growth for growth, _ in found]


def _growth(census: Census, place: Place, course: _Course, fresh: _Holding, steps: int) -> Growth:
    first, last = course[0], course[-1]
    return Growth(
        [place],
        n_bytes=(bytes_of(last.blocks) - bytes_of(first.blocks)) / steps,
        saved_bytes=(bytes_of(last.blocks - last.direct) - bytes_of(first.blocks - first.direct))
        / steps,
        nodes=(len(last.nodes) - len(first.nodes)) / steps,
        only_scalars=all(n_bytes <= 8 for _, n_bytes in fresh.direct),
        through_views=bool(fresh.views),
        line=census.line_of(fresh.direct) or census.line_of(fresh.blocks),
    )


def _merged(growths: list[Growth]) -> list[Growth]:
    """One line that feeds an entry for each layer is one leak."""
    found: dict[tuple[str, str, Line | None], Growth] = {}
    for growth in growths:
        (place,) = growth.places
        first = found.setdefault((place.pattern, place.bound, growth.line), growth)
        if first is not growth:
            first.places.append(place)
            first.sharers += growth.sharers
            first.n_bytes += growth.n_bytes
            first.saved_bytes += growth.saved_bytes
            first.nodes += growth.nodes
            first.only_scalars &= growth.only_scalars
            first.through_views |= growth.through_views
    return list(found.values())
