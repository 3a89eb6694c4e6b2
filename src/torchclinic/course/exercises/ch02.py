"""Exercises for chapter 02: keys, prefixes and safe loading."""

import copy
import operator
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchclinic.course.exercises.grading import Answer, Exercise, Mistake, case, require


def _tree(**children: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(children))


def strip_prefix(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key.removeprefix("module."): value for key, value in state.items()}


def _check_strip_prefix(answer: Answer) -> None:
    renames = [
        ("module.fc.weight", "fc.weight", "Remove `module.` from the front, dot included."),
        ("module.decoder.bias", "decoder.bias", "`lstrip` removes letters, not a prefix."),
        ("classifier.weight", "classifier.weight", "Cut only when the prefix is there."),
        ("conv_module.weight", "conv_module.weight", "`replace` looks everywhere in a key."),
        ("modules.0.weight", "modules.0.weight", "The prefix ends with a dot."),
        ("module.a.module.bias", "a.module.bias", "Remove it only from the front."),
        ("module.module.bias", "module.bias", "Remove it once: the second may be a real child."),
    ]
    for key, wanted, advice in renames:
        state = {key: torch.ones(2)}
        with case(f"the key `{key}`"):
            result = answer(state)
            require(isinstance(result, Mapping), "return the new dictionary.")
            require(list(state) == [key], "your function edits `state`. Build a new dictionary.")
            require(result, "your function drops it. Keep the keys that have no prefix too.")
            require(
                list(result) == [wanted],
                f"your function renames it to `{next(iter(result))}`, but it should "
                f"{'stay as it is' if wanted == key else f'become `{wanted}`'}. {advice}",
            )
            require(torch.equal(result[wanted], torch.ones(2)), "its tensor has changed.")


def try_load(model: nn.Module, state: dict[str, torch.Tensor]) -> bool:
    wanted = {key: value.shape for key, value in model.state_dict().items()}
    if wanted != {key: value.shape for key, value in state.items()}:
        return False
    model.load_state_dict(state)
    return True


def _check_try_load(answer: Answer) -> None:
    def net(classes: int = 2) -> nn.Module:
        return _tree(body=nn.Linear(3, 4), norm=nn.BatchNorm1d(4), head=nn.Linear(4, classes))

    def equal(model: nn.Module, state: Mapping[str, torch.Tensor]) -> bool:
        return all(torch.equal(value, state[key]) for key, value in model.state_dict().items())

    donor = net()
    donor(torch.randn(8, 3))  # moves the buffers
    good = dict(donor.state_dict())
    for description, state in {
        "a state dict that fits": dict(good),
        "a state dict that fits, with its keys in another order": dict(reversed(good.items())),
    }.items():
        with case(description):
            model = net()
            own = list(model.parameters())
            require(answer(model, state) is True, "return `True`.")
            require(
                all(map(operator.is_, own, model.parameters())),
                "the model has new parameters, which cuts its optimizer off. Avoid `assign=True`.",
            )
            require(equal(model, good), "you return `True`, but the model was not loaded.")

    for description, state in {
        "a head of another size": {**good, "head.weight": torch.ones(5, 4)},
        "a transposed weight": {**good, "head.weight": torch.ones(4, 2)},
        "a missing key": {key: value for key, value in good.items() if key != "head.bias"},
        "an unexpected key": {**good, "extra.weight": torch.ones(1)},
    }.items():
        with case(description):
            model = net()
            before = copy.deepcopy(model.state_dict())
            require(answer(model, state) is False, "return `False`: it does not fit exactly.")
            require(
                equal(model, before),
                "the tensors that matched were overwritten. Check before you load. If you keep a "
                "backup instead, include the buffers, and copy it: `state_dict()` shares the "
                "model's memory.",
            )


def match_keys(state: dict[str, torch.Tensor], model: nn.Module) -> dict[str, torch.Tensor]:
    def outer_wrappers(keys: list[str]) -> str:
        prefix = ""
        while True:
            for step in ("module.", "_orig_mod."):
                if keys and all(key.startswith(prefix + step) for key in keys):
                    prefix += step
                    break
            else:
                return prefix

    wanted = list(model.state_dict())
    old, new = outer_wrappers(list(state)), outer_wrappers(wanted)
    renamed = {new + key.removeprefix(old): value for key, value in state.items()}
    if set(renamed) != set(wanted):
        raise ValueError(f"these keys do not correspond: {sorted(set(renamed) ^ set(wanted))}")
    return renamed


def _check_match_keys(answer: Answer) -> None:
    def plain() -> nn.Module:
        return _tree(first=nn.Linear(2, 2), second=nn.Linear(2, 2))

    def with_child() -> nn.Module:
        return _tree(module=_tree(first=nn.Linear(2, 2)), first=nn.Linear(2, 2))

    def only_child() -> nn.Module:
        return _tree(module=nn.Linear(2, 2))

    strip = "Remove the wrappers' prefixes, however many there are."
    add = "When the model is wrapped, its prefixes must be added."
    child = "Its child named `module` is no wrapper. A wrapper's prefix is on every key."
    cases = [
        ("a wrapped checkpoint", plain, "module.", "", strip),
        ("a checkpoint that fits already", plain, "", "", "Leave such keys alone."),
        ("stacked wrappers", plain, "module._orig_mod.", "", strip),
        ("wrappers stacked the other way round", plain, "_orig_mod.module.", "", strip),
        ("a plain checkpoint and a wrapped model", plain, "", "module.", add),
        ("a different wrapper on each side", plain, "module.", "_orig_mod.", add),
        ("a model with children `module` and `first`", with_child, "", "", child),
        ("a wrapped checkpoint of a model with a child `module`", with_child, "module.", "", child),
        ("a model whose only child is `module`", only_child, "module.", "", add),
    ]
    for description, build, saved_prefix, model_prefix, advice in cases:
        source, model = build().state_dict(), build()
        for attribute in reversed(model_prefix.split(".")[:-1]):
            model = _tree(**{attribute: model})
        # Reversed, so that pairing keys by position cannot pass.
        state = {saved_prefix + key: value for key, value in reversed(source.items())}
        with case(description):
            mixed_up = child if build is with_child else "Match by name, not by position."
            _require_matched(answer(state, model), source, model_prefix, advice, mixed_up)

    other = _tree(first=nn.Linear(2, 2), third=nn.Linear(2, 2)).state_dict()
    longer = {**plain().state_dict(), "third.bias": torch.ones(2)}
    for description, state in {"another model's keys": other, "one key too many": longer}.items():
        with case(description):
            try:
                answer(state, plain())
            except ValueError:
                continue
            raise Mistake("raise `ValueError`, instead of returning a part or a guess.")


def _require_matched(
    result: Any, source: Mapping[str, torch.Tensor], prefix: str, advice: str, mixed_up: str
) -> None:
    require(isinstance(result, Mapping), "return the renamed dictionary.")
    wanted = {prefix + key: value for key, value in source.items()}
    require(
        set(result) == set(wanted),
        f"you return the keys {sorted(result)}, but the model wants {sorted(wanted)}. {advice}",
    )
    require(
        all(torch.equal(result[key], value) for key, value in wanted.items()),
        f"the keys are right, but they hold the wrong tensors. {mixed_up}",
    )


EXERCISES = (
    Exercise(
        "Strip the prefix and nothing else",
        strip_prefix,
        _check_strip_prefix,
        hints=(
            "A dictionary comprehension over `state.items()` builds a new dictionary.",
            "Strings have a method that removes a prefix only if it is there.",
            "Use `key.removeprefix('module.')` as the new key.",
        ),
        explanation="`removeprefix` acts once, at the front, and only on a match. `replace` also "
        "cuts inside names such as `conv_module.weight`, `key[7:]` cuts keys with no prefix, and "
        "`lstrip` takes its argument as a set of letters, so it eats the start of `decoder`. "
        "Like any new dictionary, this one lacks `_metadata`: section 6 shows when that matters.",
    ),
    Exercise(
        "Load all or nothing",
        try_load,
        _check_try_load,
        hints=(
            "Catching the error is too late: by then, the tensors that matched are overwritten.",
            "A load succeeds when both sides have the same keys, with the same shapes.",
            "Build `{key: value.shape ...}` for `model.state_dict()` and for `state`, and load "
            "only if the two are equal.",
        ),
        explanation="Dictionaries compare equal when they have the same keys and values, in any "
        "order, so one comparison covers missing keys, unexpected keys and shapes. Restoring a "
        "deep copy after a failure also works, and also covers layers whose own loading code "
        "raises, at the price of a second copy of the weights.",
    ),
    Exercise(
        "Let the model decide",
        match_keys,
        _check_match_keys,
        hints=(
            "`model.state_dict()` lists the keys that you must end up with.",
            "A wrapper around the whole model puts its prefix on *every* key. Treat each side's "
            "keys as a set, not one by one.",
            "On each side, peel `module.` or `_orig_mod.` for as long as all keys start with it. "
            "Swap the checkpoint's peeled prefix for the model's, then compare the sets of keys.",
        ),
        explanation="A real child named `module` that has siblings is never peeled, because the "
        "siblings' keys lack the prefix. An only child is peeled from both sides, and comes back "
        "as part of the model's prefix, so it does no harm to mistake it for a wrapper. The last "
        "comparison turns anything unforeseen into an error. A wrapper around just one layer puts "
        "its name in the middle of a key, and this function rightly refuses such a file.",
    ),
)
