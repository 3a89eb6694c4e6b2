"""Work out which of a model's parameters each of an optimizer's tensors has become."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchclinic._core.optimizers import held
from torchclinic._core.tensors import has_values, host_copy, same_values
from torchclinic._wrappers import WRAPPER_STEPS, bare_name, bare_parameters
from torchclinic.plan import Plan


@dataclass
class Pairing:
    """Tensors hash by identity, so they serve as keys."""

    successor: dict[Tensor, Tensor] = field(default_factory=dict)
    # Paired well enough to keep their group, but their state could be another tensor's.
    unproven: set[Tensor] = field(default_factory=set)
    taken: set[Tensor] = field(default_factory=set)

    def add(self, old: Tensor, new: Tensor | None) -> bool:
        if new is None or old in self.successor or new in self.taken:
            return False
        self.successor[old] = new
        self.taken.add(new)
        return True


def pair(
    model: nn.Module, optimizer: Optimizer, source: nn.Module | None, plan: Plan | None
) -> Pairing:
    """By identity, name in `source`, stored names, then equal values. Never by position."""
    pairing, parameters = Pairing(), set(model.parameters())
    for old in held(optimizer):
        pairing.add(old, old if old in parameters else None)
    edited_in_place = bool(pairing.successor)
    equal = _equal_sets(pairing, model, optimizer)

    # In a Sequential a name is only a position, so a lone twin under another name overrules it.
    twins = {
        olds[0]: news[0]
        for olds, news in equal
        if len(olds) == len(news) == 1 and (olds[0] != olds[0].flatten()[:1]).any()
    }
    claimed, has_equal = set(twins.values()), {old for olds, news in equal if news for old in olds}
    for old, new in _namesakes(model, optimizer, source):
        contradicted = twins[old] is not new if old in twins else new in claimed
        if not contradicted and pairing.add(old, new) and edited_in_place and old not in has_equal:
            pairing.unproven.add(old)  # a new layer under the old one's name

    if plan is not None:
        _pair_by_cut_values(pairing, model, optimizer, plan)

    group_of = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
    for olds, news in equal:
        olds = [old for old in olds if old not in pairing.successor]
        news = [new for new in news if new not in pairing.taken]
        if len(news) > len(olds):
            flags = {old.requires_grad for old in olds}
            news = [new for new in news if new.requires_grad in flags]
        if len(olds) == len(news) and len({group_of[old] for old in olds}) == 1:
            for old, new in zip(olds, news, strict=True):
                pairing.add(old, new)
            pairing.unproven.update(olds if len(olds) > 1 else ())
    return pairing


def _pair_by_cut_values(
    pairing: Pairing, model: nn.Module, optimizer: Optimizer, plan: Plan
) -> None:
    """Pair a tensor with the one parameter that it equals once it is cut as that one was."""
    named, options = bare_parameters(model), defaultdict(list)
    olds = [old for old in held(optimizer) if old not in pairing.successor and has_values(old)]
    for name in plan.names():
        if (new := by_name(named, name)) is not None:
            for old in olds:
                if list(old.shape) in plan.shapes(name) and same_values(
                    plan.cut(name, old.detach()), new
                ):
                    options[new].append(old)
    claims = Counter(old for candidates in options.values() for old in candidates)
    for new, (old, *others) in options.items():
        if not others and claims[old] == 1:
            pairing.add(old, new)


def _namesakes(
    model: nn.Module, optimizer: Optimizer, source: nn.Module | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    named, olds = bare_parameters(model), set(held(optimizer))
    for name, old in (bare_parameters(source) if source is not None else {}).items():
        if old in olds:
            yield old, by_name(named, name)
    for group in optimizer.param_groups:
        names = group.get("param_names", ())
        if len(names) == len(group["params"]):
            for name, tensor in zip(_as_in(model, named, names), group["params"], strict=True):
                yield tensor, by_name(named, name)


def by_name(named: Mapping[str, Tensor], name: str) -> Tensor | None:
    """Masking renames `weight` to `weight_orig`, and making it permanent renames it back."""
    spellings = (name, f"{name}_orig", name.removesuffix("_orig"))
    return next((named[spelling] for spelling in spellings if spelling in named), None)


def _as_in(model: nn.Module, named: Mapping[str, Tensor], stored: Iterable[str]) -> list[str]:
    """Stored names, less as many leading wrapper steps as makes the most of them fit."""
    readings = [list(stored)]
    while readings[-1] and all(n.partition(".")[0] in WRAPPER_STEPS for n in readings[-1]):
        readings.append([name.partition(".")[2] for name in readings[-1]])
    readings.append([bare_name(model, name) for name in readings[0]])
    return max(readings, key=lambda names: sum(by_name(named, n) is not None for n in names))


def _equal_sets(
    pairing: Pairing, model: nn.Module, optimizer: Optimizer
) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The unpaired tensors, in sets of equal values: (the optimizer's, the model's)."""
    olds = [old for old in held(optimizer) if old not in pairing.successor]
    news: list[Tensor] = [new for new in model.parameters() if olds and new not in pairing.taken]
    buckets: dict[Hashable, list[tuple[Tensor, list[Tensor], list[Tensor]]]] = defaultdict(list)
    for side, tensors in enumerate((olds, news)):
        for tensor in filter(has_values, tensors):
            values = host_copy(tensor).to(torch.cfloat if tensor.is_complex() else torch.float)
            bucket = buckets[values.shape, repr(values.to_dense().flatten()[:4].tolist())]
            found = next((each for each in bucket if same_values(each[0], values)), None)
            if found is None:
                bucket.append(found := (values, [], []))
            (found[1], found[2])[side].append(tensor)
    return [(olds, news) for bucket in buckets.values() for _, olds, news in bucket]
