"""Find the attributes that repeat a layer's width, such as `num_features` or `config.hidden_dim`.

Nothing in a model ties such a setting to its layer. It is taken to be one if its name is that of a
width, and its value was the width of a layer that has been cut inside the module that holds it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from torchclinic._core.containers import attributes, items
from torchclinic._wrappers import bare_name
from torchclinic.plan import SIZES, Settings
from torchclinic.pruning.layer_roles import MIXERS, width_attributes

_WIDTH = re.compile(
    r"(?<![a-z])(features|channels?|chs|chans|(in)?planes|(?<!head_)dims?|units|filters|hidden|d_ff"
    r"|(?<!base_)widths?|d_model|n_inner|(hidden|intermediate|embed|embedding)_sizes?)$"
)
# By convention, what the head is given.
_FINAL = {"num_features", "head_hidden_size", "last_channel"}


class _Side(NamedTuple):
    """A width before and after the cut. `way` is "in" or "out" for a layer that makes channels."""

    way: str
    old: int
    new: int


def find_settings(full: nn.Module, small: nn.Module) -> Settings:
    """`small` is a cut copy of `full`. A setting with no one right value gets None for it."""
    found: Settings = {}
    configs: set[int] = set()
    for (path, before), after in zip(full.named_modules(), small.modules(), strict=True):
        own = {name: value for name, value in vars(before).items() if name[0] != "_"}
        if not any(before.children()):  # the plan has the sizes of torch's own layers
            own = {name: value for name, value in own.items() if name not in SIZES}
        if (config := own.pop("config", None)) is not None and id(config) not in configs:
            configs.add(id(config))  # it is judged once, for the outermost module that holds it
            fields = {**attributes(config), **dict(items(config))}
            own |= {f"config.{k}": v for k, v in fields.items() if not str(k).startswith("_")}
        for name, value in own.items():
            if widths := set(_widths(name, value)):
                meant = _meant(name, [s for s in _sides(before, after) if s.old in widths])
                if any(side.new != side.old for side in meant):
                    news = {side.new for side in meant}
                    # A bare `width` may as well be an image's.
                    is_sure = type(value) is int and len(news) == 1 and "width" not in name
                    entry = [value, news.pop()] if is_sure else None
                    found.setdefault(bare_name(full, path), {})[name] = entry
    return found


def _widths(name: str, value: Any, depth: int = 3) -> Iterator[int]:
    """The widths in a setting, which may be a list, or a table such as timm's `feature_info`."""
    if type(value) is int and _WIDTH.search(name):
        yield value
    for key, held in items(value) if depth else ():
        yield from _widths(key if isinstance(key, str) else name, held, depth - 1)


def _sides(before: nn.Module, after: nn.Module) -> Iterator[_Side]:
    for old, new in zip(before.modules(), after.modules(), strict=True):
        if isinstance(old, MIXERS):
            for way, name in width_attributes(old).items():
                yield _Side(way, getattr(old, name), getattr(new, name))
        else:
            for was, now in zip(old.parameters(False), new.parameters(False), strict=True):
                yield from (_Side("", *pair) for pair in zip(was.shape, now.shape, strict=True))


def _meant(name: str, sides: list[_Side]) -> list[_Side]:
    """Of the sides that had the setting's value, those that its name may speak of."""
    name = name.removeprefix("config.")
    if name.startswith(("in_", "input_")):
        return [side for side in sides if side.way == "in"][:1]
    if name.startswith(("out_", "output_")):
        return [side for side in sides if side.way == "out"][-1:]
    # Unless the first of them is still whole: `num_features` may count a table's columns too.
    if name in _FINAL and sides and not (sides[0].way == "in" and sides[0].new == sides[0].old):
        return sides[-1:]
    return sides
