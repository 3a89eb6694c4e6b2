"""Watch a model run, to find the layers that give its output and those that feed attention."""

from collections.abc import Container, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchclinic._core.compat.modules import Convolution
from torchclinic._core.containers import tensors_in
from torchclinic.pruning.trial_runs import call

# What makes channels. Everything else passes them on, or scales them one by one.
MIXERS = (Convolution, nn.Linear)
_PRODUCTS = {"scaled_dot_product_attention", "matmul", "bmm", "baddbmm", "einsum"}


def is_depthwise(layer: nn.Module) -> bool:
    is_grouped = isinstance(layer, Convolution) and layer.groups > 1
    return is_grouped and layer.groups == layer.in_channels == layer.out_channels


def width_attributes(mixer: nn.Module) -> dict[str, str]:
    """For "in" and "out", the attribute that holds that side's number of channels."""
    if isinstance(mixer, nn.Linear):
        return {"in": "in_features", "out": "out_features"}
    return {"in": "in_channels", "out": "out_channels"}


@dataclass(frozen=True)
class Roles:
    """`projections` make the queries, keys and values of attention that is written out by hand."""

    outputs: set[nn.Module]
    projections: set[nn.Module]


class _Products(TorchFunctionMode):
    """Notes the operands of batched matrix products."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[list[Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in _PRODUCTS:
            self.operands.append([t.grad_fn for t in tensors_in((args, kwargs)) if t.ndim > 2])
        return func(*args, **(kwargs or {}))


def find_roles(model: nn.Module, example: Any) -> Roles:
    """Parameters must require grad."""
    maker: dict[Any, nn.Module] = {}

    def note(layer: nn.Module, _: Any, output: Any) -> None:
        maker.update((tensor.grad_fn, layer) for tensor in tensors_in(output) if tensor.grad_fn)

    with ExitStack() as stack, _Products() as products:
        for layer in model.modules():
            if isinstance(layer, MIXERS) and not is_depthwise(layer):
                stack.enter_context(layer.register_forward_hook(note))
        outputs: list[Tensor] = list(tensors_in(call(model, example)))

    projections: set[Any] = set()
    for operands in products.operands:
        sources = [found for node in operands if (found := _nearest([node], maker))]
        for found in sources if len(sources) > 1 else ():  # one alone is a product with a weight
            # Layers that feed each other are a residual stream, which attention may pool directly.
            if not _nearest([earlier for node in found for earlier in _inputs(node)], found):
                projections |= found
    last = _nearest([tensor.grad_fn for tensor in outputs], maker)
    return Roles({maker[node] for node in last}, {maker[node] for node in projections})


def _inputs(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions]


def _nearest(nodes: Iterable[Any], wanted: Container[Any]) -> set[Any]:
    """The first of `wanted` on each way back through autograd's graph."""
    waiting, seen = list(nodes), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [] if node in wanted else _inputs(node)
    return {node for node in seen if node in wanted}
