"""Ask Torch-Pruning which channels must go together, and write a choice of them as a plan."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchclinic._core.compat.modules import BatchOrInstanceNorm
from torchclinic._core.containers import tensors_in
from torchclinic._core.packages import require
from torchclinic._text import listed
from torchclinic._wrappers import bare_name
from torchclinic.plan import Round
from torchclinic.pruning.layer_roles import MIXERS, find_roles, is_depthwise, width_attributes
from torchclinic.pruning.trial_runs import call
from torchclinic.report import ClinicError

Side = Literal["in", "out"]
_PER_CHANNEL = (BatchOrInstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.PReLU, nn.Embedding)
_ATTENTION = "it feeds attention, whose widths stay"
# Of one edge in one search, and at once, as a multiple of the model's widest layer.
_MOST_CROSSINGS, _MOST_INDICES = 100, 16


@dataclass(frozen=True)
class Member:
    """Channel `own[i]` of this side of a layer goes when the group's channel `root[i]` does.

    `dim` is set for a parameter that is in no layer of its own, and `name` is then its name.
    """

    name: str
    side: Side
    own: list[int]
    root: list[int]
    dim: int | None = None


@dataclass
class Group:
    """A layer's output channels, with all that depends on them."""

    name: str
    members: list[Member]
    importance: Tensor
    # Grouped convolutions and GroupNorm need each of their blocks cut alike.
    blocks: int
    removed: set[int] = field(default_factory=set)


def find_groups(
    model: nn.Module, example: Any, spared: set[str]
) -> tuple[list[Group], dict[str, str]]:
    """The groups that could shrink, and why the others cannot. Parameters must require grad."""
    tp = require("torch_pruning", "Removing channels")
    names: dict[Any, str] = {layer: bare_name(model, n) for n, layer in model.named_modules()}
    names.update({p: bare_name(model, n) for n, p in nn.Module.named_parameters(model)})
    uses: Counter[Tensor] = Counter(
        p for layer in names if isinstance(layer, nn.Module) for p in layer.parameters(False)
    )
    roles = find_roles(model, example)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = tp.DependencyGraph().build_dependency(
                model,
                example_inputs=(example,),
                forward_fn=lambda *_: [t for t in tensors_in(call(model, example)) if t.grad_fn],
                verbose=False,
            )
    except Exception as error:
        raise ClinicError(
            f"Torch-Pruning cannot trace this model ({type(error).__name__}: {listed([error])}). "
            "A channel shuffle or a reshape of the channels is the usual cause. Shrink a part of "
            "the model that has none, and put that back in."
        ) from error

    def obstacle(layer: Any, side: Side) -> str:
        if isinstance(layer, Tensor):
            return "it shares a tied weight" if uses[layer] > 1 else ""
        if side == "out" and layer in roles.outputs:
            return "it gives the model's output"
        if layer in roles.projections:
            return _ATTENTION
        if side == "out" and names[layer] in spared:
            return "it was spared"
        if not isinstance(layer, MIXERS + _PER_CHANNEL):
            return f"it meets a {type(layer).__name__}, which cannot be cut"
        if isinstance(layer, nn.LayerNorm) and len(layer.normalized_shape) > 1:
            return "it meets a LayerNorm over several dimensions"
        if not isinstance(getattr(layer, "weight", None), nn.Parameter | None):
            return "it meets a computed weight, such as weight norm's"
        if hasattr(layer, "weight_fake_quant"):
            return "it is prepared for quantization, which should come after pruning"
        own = {**dict(layer.named_parameters("", False)), **dict(layer.named_buffers("", False))}
        if isinstance(layer, MIXERS):
            width = getattr(layer, width_attributes(layer)[side])
            if any(t.ndim > 1 and width in t.shape for n, t in own.items() if n != "weight"):
                return f"it meets a {type(layer).__name__}, whose extra weights cannot be cut"
        return "it shares a tied weight" if any(uses[p] > 1 for p in layer.parameters()) else ""

    groups, skipped, crossings = [], {}, _limit_search(graph, model)
    done: set[Any] = set()
    stream: set[tuple[str, Side]] = set()
    for root in model.modules():
        if not isinstance(root, MIXERS) or is_depthwise(root) or root in done:
            continue
        if root not in graph.module2node:
            skipped[names[root]] = (
                "in eval mode it is unused, detached, run by its owner or in a reentrant checkpoint"
            )
            continue
        if root in roles.projections:
            skipped[names[root]] = _ATTENTION
            continue
        try:
            crossings.clear()
            width = root.out_features if isinstance(root, nn.Linear) else root.out_channels
            pruner = graph.get_pruner_of_module(root).prune_out_channels
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = graph.get_pruning_group(root, pruner, list(range(width)))
            members, reasons, blocks = [], [], 1
            for item in found:
                node, layer = item.dep.target, item.dep.target.module
                if layer not in names:  # an operator, such as an addition
                    continue
                side: Side = "out" if graph.is_out_channel_pruning_fn(item.dep.handler) else "in"
                reasons.append(obstacle(layer, side))
                done.update([layer] if side == "out" else [])
                if not is_depthwise(layer):
                    blocks = math.lcm(
                        blocks, getattr(layer, "groups", getattr(layer, "num_groups", 1))
                    )
                dim = node.pruning_dim if isinstance(layer, Tensor) else None
                members.append(
                    Member(names[layer], side, list(item.idxs), list(item.root_idxs), dim)
                )
            if _ATTENTION in reasons:
                stream |= {(member.name, member.side) for member in members}
            if reason := next(filter(None, reasons), ""):
                skipped[names[root]] = reason
                continue
            importance = tp.importance.GroupMagnitudeImportance()(found).detach().float().cpu()
            importance.view(blocks, width // blocks)
        except Exception:  # Torch-Pruning's index arithmetic fails in many ways on reshapes
            skipped[names[root]] = (
                "its channels could not be followed, as through a reshape or a gate"
            )
        else:
            groups.append(Group(names[root], members, importance.nan_to_num(), blocks))
    heads = _square_heads(model, groups, stream)
    skipped |= dict.fromkeys(heads, "it has the transformer's hidden size")
    return [group for group in groups if group.name not in heads], skipped


def _limit_search(graph: Any, model: nn.Module) -> Counter[int]:
    """Make Torch-Pruning's search fail where it would never end. Clear the result between two.

    Channels that are sliced and added back, as in a rotary embedding, shift on each lap of the
    graph. Those that are reshaped into windows multiply.
    """
    crossings: Counter[int] = Counter()
    most = _MOST_INDICES * max((size for p in model.parameters() for size in p.shape), default=1)

    def cross(edge: int, indices: Any) -> Any:
        crossings[edge] += 1
        if crossings[edge] > _MOST_CROSSINGS or len(indices) > most:
            raise RecursionError
        return indices

    for node in graph.module2node.values():
        for edge in node.dependencies:
            edge.index_mapping = [*edge.index_mapping, partial(cross, id(edge))]
    return crossings


def _square_heads(
    model: nn.Module, groups: list[Group], stream: set[tuple[str, Side]]
) -> list[str]:
    """Groups that carry a transformer's hidden size beyond its blocks, as BERT's pooler does.

    `stream` has the sides of layers that attention keeps. A feed-forward block leads back there.
    """
    layers = {bare_name(model, name): layer for name, layer in model.named_modules()}
    return [
        group.name
        for group in groups
        if (group.name, "in") in stream
        and getattr(layers[group.name], "in_features", None) == len(group.importance)
        and not any((m.name, "out") in stream for m in group.members if m.side == "in")
    ]


def removals(groups: Iterable[Group]) -> dict[tuple[str, Side, int | None], set[int]]:
    removed: dict[tuple[str, Side, int | None], set[int]] = defaultdict(set)
    for group in groups:
        for member in group.members:
            pairs = zip(member.own, member.root, strict=True)
            removed[member.name, member.side, member.dim] |= {
                o for o, r in pairs if r in group.removed
            }
    return {key: channels for key, channels in removed.items() if channels}


def as_round(model: nn.Module, groups: Iterable[Group]) -> Round:
    """What removing the groups' chosen channels does to each tensor, and to each layer's sizes."""
    layers = {bare_name(model, name): layer for name, layer in model.named_modules()}
    result: Round = {"tensors": {}, "layers": defaultdict(dict)}

    def keep(name: str, tensor: Tensor, dim: int, channels: set[int]) -> None:
        blank = {"shape": list(tensor.shape), "kept": [None] * tensor.ndim}
        kept = [index for index in range(tensor.shape[dim]) if index not in channels]
        result["tensors"].setdefault(name.lstrip("."), blank)["kept"][dim] = kept

    for (name, side, dim), channels in removals(groups).items():
        if dim is not None:
            path, _, attribute = name.rpartition(".")
            keep(name, getattr(layers[path], attribute), dim, channels)
            if isinstance(norm := layers[path], nn.RMSNorm):  # unknown to Torch-Pruning
                result["layers"][path]["normalized_shape"] = norm.normalized_shape[0] - len(
                    channels
                )
            continue
        layer = layers[name]
        if isinstance(layer, nn.PReLU) and layer.num_parameters == 1:
            continue
        for attribute, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            if attribute == "weight" and tensor.ndim > 1:
                keep(f"{name}.weight", tensor, weight_dim(layer, side), channels)
            elif side == "out" and tensor.ndim == 1:
                keep(f"{name}.{attribute}", tensor, 0, channels)
        for attribute in _size_attributes(layer, side):
            size = getattr(layer, attribute)
            size = size[0] if attribute == "normalized_shape" else size
            result["layers"][name][attribute] = size - len(channels)
    return {**result, "layers": dict(result["layers"])}


def weight_dim(layer: nn.Module, side: Side) -> int:
    if is_depthwise(layer):
        return 0
    flipped = isinstance(layer, nn.Embedding) or getattr(layer, "transposed", False)
    return int((side == "in") != flipped)


def _size_attributes(layer: nn.Module, side: Side) -> list[str]:
    if is_depthwise(layer):
        return ["in_channels", "out_channels", "groups"]
    if isinstance(layer, MIXERS):
        return [width_attributes(layer)[side]]
    options = (
        "num_features",
        "num_channels",
        "num_parameters",
        "embedding_dim",
        "normalized_shape",
    )
    return [attribute for attribute in options if hasattr(layer, attribute)]


def choose(groups: list[Group], ratio: float, ranking: str, round_to: int) -> None:
    """Set each group's `removed` to its weakest channels, leaving a multiple of `round_to`."""
    if not groups:
        return
    everything = torch.cat([group.importance for group in groups])
    losers = torch.zeros_like(everything, dtype=torch.bool)
    losers[everything.argsort(stable=True)[: round(ratio * len(everything))]] = True
    for group, lost in zip(groups, losers.split([len(g.importance) for g in groups]), strict=True):
        width = len(group.importance)
        wanted = width - int(lost.sum()) if ranking == "global" else width * (1 - ratio)
        # Rounding a narrow layer would overrule the ratio.
        step = math.lcm(group.blocks, round_to if width >= 2 * round_to else 1)
        # A norm over one channel gives a constant, so each block keeps two.
        fewest = math.ceil(2 * group.blocks / step)
        kept = min(width, max(fewest, math.floor(wanted / step + 0.5)) * step)
        if wanted == width:
            continue
        size = width // group.blocks
        order = group.importance.view(group.blocks, size).mean(dim=0).argsort(stable=True)
        weakest = order[: (width - kept) // group.blocks].tolist()
        group.removed = {block * size + index for block in range(group.blocks) for index in weakest}
