"""Stage 3 of `load`: choose the part of a file that holds this model, and match it key by key."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from torchclinic._text import listed
from torchclinic._wrappers import WRAPPER_STEPS
from torchclinic.checkpoints.key_names import (
    Steps,
    by_core,
    core,
    label,
    split,
    translate,
    wrapper_order,
)
from torchclinic.checkpoints.stage2_find_weights import Contents, Leaf
from torchclinic.checkpoints.target_model import Target
from torchclinic.plan import Plan
from torchclinic.report import ClinicError

Layer = dict[str, Leaf]


@dataclass
class Match:
    """One way to read the file as this model. Dictionaries are by the model's keys."""

    target: Target
    prefix: Steps
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, list[Leaf]] = field(default_factory=dict)
    misfits: dict[str, str] = field(default_factory=dict)
    converted: list[str] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)
    runners_up: list[str] = field(default_factory=list)
    covered: set[Hashable] = field(default_factory=set)

    def used(self) -> list[Leaf]:
        return [leaf for leaves in self.sources.values() for leaf in leaves]

    def place(self) -> Steps:
        """The prefix as the file spells it, with the wrapper steps that all its keys share."""
        place: list[str] = []
        for step, *others in zip(*(leaf.steps[:-1] for leaf in self.used()), strict=False):
            is_past = step not in WRAPPER_STEPS and len(core(tuple(place))) == len(self.prefix)
            if is_past or any(other != step for other in others):
                break
            place.append(step)
        return tuple(place)


def match_keys(contents: Contents, model: nn.Module, key: str | None, partial: bool) -> Match:
    """The one entry that fits best. It refuses when there is none, or no single one."""
    target = Target(model, _plan(contents, model, partial))
    chosen, leaves = contents.under(key)
    layers: dict[Steps, Layer] = defaultdict(dict)
    for leaf in leaves:
        path, name = split(leaf.steps)
        if name in layers[path]:
            raise ClinicError(
                f"{contents.path} has two tensors named {listed([leaf.name])}, in different "
                "dictionaries. Save the one that you want in a file of its own."
            )
        layers[path][name] = leaf
    # SWA's counter makes a layer of the wrapper itself, which would crowd out the model's root.
    layers = {path: layer for path, layer in layers.items() if set(layer) != {"n_averaged"}}

    matches: dict[Steps, Match] = {}
    for whole, paths in by_core(layers).items():
        for cut in range(len(core(chosen)), len(whole) + 1):
            if wanted := target.groups.get(whole[cut:]):
                if (match := matches.get(whole[:cut])) is None:
                    match = matches[whole[:cut]] = Match(target, whole[:cut])
                _pair_layers(match, target, wanted, {path: layers[path] for path in paths})

    def rank(match: Match) -> tuple[int, int]:
        fitting = len(match.covered & target.required)
        return fitting, 0 if fitting else len(match.sources) + len(match.clashes)

    ranked = sorted((m for m in matches.values() if rank(m) > (0, 0)), key=rank, reverse=True)
    if not ranked:
        raise ClinicError(
            f"{contents.path} and this model have no keys in common, so nothing was loaded. The "
            f"file has {listed((leaf.name for leaf in leaves), 3)}. The model wants "
            f"{listed(target.state, 3)}. Check that it is the right file, and the right class."
        )
    best, rivals = ranked[0], [match for match in ranked if rank(match) == rank(ranked[0])]
    exact = [match for match in rivals if key is not None and match.prefix == core(chosen)]
    if exact:
        best = exact[0]
    elif len(rivals) > 1 and rank(best)[0]:
        places = [label(match.place()) for match in rivals]
        raise ClinicError(
            f"{contents.path} has {len(places)} entries that fit this model equally well: "
            f"{listed(places, 12)}. Choose one, as in `key={'.'.join(best.place())!r}`."
        )
    if best.clashes:
        raise ClinicError(
            f"In {contents.path}, several keys could mean the same tensor of the model: "
            f"{listed(best.clashes, 12)}. Choose a part of the file with `key=`, or rename them."
        )
    if key is None:
        close = (m for m in ranked[1:] if 2 * len(m.sources) >= len(best.sources) > 1)
        best.runners_up = [".".join(match.place()) for match in close]
    _add_counter(best, target, leaves)
    return best


def _plan(contents: Contents, model: nn.Module, partial: bool) -> Plan | None:
    if not contents.is_ours or contents.root.get("plan") is None:
        return None
    plan = Plan.from_dict(contents.root["plan"])
    if (misfits := plan.misfits(model)) and not partial:
        raise ClinicError(
            f"{contents.path} is of a pruned model. Its plan cuts {listed(misfits[:1])} from "
            f"{tuple(plan.shapes(misfits[0])[0])}, but this model has no such tensor. Build it as "
            "it was before pruning."
        )
    return plan.without(misfits) if partial else plan


def _pair_layers(
    match: Match, target: Target, wanted: list[Steps], found: dict[Steps, Layer]
) -> None:
    if len(found) != len(wanted):
        names = {name for path in wanted for name in target.layers[path]}
        # Such as a loss saved beside the weights: it shares their path, but none of their names.
        found = {path: layer for path, layer in found.items() if _offers(layer, names)}
    if len(found) > len(wanted):
        match.clashes += [leaf.name for layer in found.values() for leaf in layer.values()]
    if len(found) < len(wanted):
        # With some absent, order says nothing. Trust only a tensor name that one layer alone has.
        pairs = [
            (options[0], path)
            for path, layer in found.items()
            if len(options := [own for own in wanted if _offers(layer, target.layers[own])]) == 1
        ]
    else:
        pairs = list(zip(wanted, sorted(found, key=wrapper_order), strict=False))

    for own, path in pairs:
        keys, layer = target.layers[own], found[path]
        for name, value, origins in translate(_values(layer), keys):
            key = keys[name]
            if key in match.sources:
                match.clashes += [layer[origins[0]].name, match.sources[key][0].name]
            match.sources[key] = [layer[origin] for origin in origins]
            if misfit := target.misfit(key, value):
                match.misfits[key] = misfit
            else:
                match.values[key] = value
                match.covered.add(target.tie[key])
                if origins != (name,):
                    match.converted.append(key)


def _values(layer: Layer) -> dict[str, Any]:
    return {name: leaf.value for name, leaf in layer.items()}


def _offers(layer: Layer, names: Any) -> bool:
    return next(translate(_values(layer), names), None) is not None


def _add_counter(match: Match, target: Target, leaves: list[Leaf]) -> None:
    """SWA's `n_averaged` sits beside the wrapper. It is loaded if the model has one."""
    for leaf in leaves:
        if leaf.steps[-1] == "n_averaged" and core(leaf.steps[:-1]) == match.prefix:
            if "n_averaged" in target.state and not target.misfit("n_averaged", leaf.value):
                match.values["n_averaged"] = leaf.value
            return
