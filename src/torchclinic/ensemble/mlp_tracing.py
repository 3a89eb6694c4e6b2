"""Watch `forward` run, and see whether what it computes is a multi-layer perceptron."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchclinic._core.calling import feed
from torchclinic.ensemble.mlp_layers import ACTIVATIONS

_QUESTIONS = {"__len__", "device", "dim", "dtype", "ndim", "numel", "shape", "size"}
_RESHAPES = {"contiguous", "flatten", "reshape", "squeeze", "unsqueeze", "view"}
_CASTS = {"double", "float", "to", "type_as"}


@dataclass(frozen=True)
class Affine:
    """The names of a layer's parameters. `inputs_first` is for a weight used as in `x @ w`."""

    weight: str
    bias: str | None
    inputs_first: bool = False


@dataclass(frozen=True)
class Pointwise:
    name: str
    options: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Trace:
    """`layers` is the whole computation, unless `obstacle` says what else there was."""

    layers: tuple[Affine | Pointwise, ...]
    obstacle: str
    calls: frozenset[str]
    output: Any


class _Tracer(TorchFunctionMode):
    """Follows one chain from the input. Any call that is not known to be harmless ends it."""

    def __init__(self, module: nn.Module, x: Any) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in module.named_parameters()}
        self.transposes: dict[int, tuple[str, Tensor]] = {}
        self.current, self.rows = x, len(x) if isinstance(x, Tensor) else 0
        self.layers: list[Affine | Pointwise] = []
        self.calls: set[str] = set()
        self.obstacle = "" if isinstance(x, Tensor) else "x is not one tensor"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "?")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "?")
        result = func(*args, **kwargs)
        self.calls.add(name)
        if name not in _QUESTIONS and not self.obstacle:
            is_torchs = (getattr(func, "__module__", None) or "torch").startswith("torch")
            if not (is_torchs and args and self._follow(name.strip("_"), args, kwargs, result)):
                self.obstacle = f"`forward` uses `{name}` in a way that a plain MLP does not"
        return result

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        source, *rest = args
        if not torch.is_grad_enabled():  # as inside a custom autograd Function
            return False
        if name in ("T", "mT", "t") and id(source) in self.names:
            self.transposes[id(result)] = self.names[id(source)], result
            return True
        if source is not self.current or getattr(result, "dtype", None) != source.dtype:
            return False
        self.current = result
        if name in _RESHAPES or (name in _CASTS and result is source):
            return result.shape[:1] == (self.rows,)
        if name in ("linear", "matmul", "mm"):
            return source.ndim == 2 and self._affine(name, [*rest, *kwargs.values()])
        if name in ("add", "iadd") and not kwargs:
            return source.ndim == 2 and self._bias(rest[0])
        return self._pointwise(name, rest, kwargs)

    def _affine(self, name: str, operands: list[Any]) -> bool:
        weight, bias = [*operands, None][:2]
        is_transposed = id(weight) in self.transposes
        own = self.transposes[id(weight)][0] if is_transposed else self.names.get(id(weight))
        if own is None or getattr(weight, "ndim", 0) != 2:
            return False
        self.layers.append(Affine(own, None, (name == "linear") == is_transposed))
        return bias is None or self._bias(bias)

    def _bias(self, bias: Any) -> bool:
        last = self.layers[-1] if self.layers else None
        if not isinstance(last, Affine) or last.bias or id(bias) not in self.names:
            return False
        self.layers[-1] = dataclasses.replace(last, bias=self.names[id(bias)])
        return bias.shape == self.current.shape[1:] and self.current.ndim == 2

    def _pointwise(self, name: str, rest: list[Any], kwargs: dict[str, Any]) -> bool:
        if name == "dropout":
            if rest or "training" not in kwargs or kwargs["p"] >= 1:
                return False
            if kwargs["training"] and kwargs["p"]:
                self.layers.append(Pointwise(name, (kwargs["p"],)))
            return True
        if name in ("softmax", "log_softmax"):
            self.layers.append(Pointwise(name))
            return self.current.ndim == 2 and [*rest, kwargs.get("dim")][0] in (1, -1)
        if name not in ACTIVATIONS:
            return False
        defaults = ACTIVATIONS[name].options
        given = {**defaults, **dict(zip(defaults, rest, strict=False)), **kwargs}
        self.layers.append(Pointwise(name, tuple(given[key] for key in defaults)))
        return given.keys() <= {*defaults, "inplace"}


def trace(module: nn.Module, x: Any) -> Trace:
    tracer = _Tracer(module, x)
    with torch.enable_grad(), tracer:
        output = feed(module, x)
    layers = tuple(tracer.layers)
    affine = [layer for layer in layers if isinstance(layer, Affine)]
    used = [name for layer in affine for name in (layer.weight, layer.bias) if name]
    obstacle = tracer.obstacle
    if not obstacle and (output is not tracer.current or not used):
        obstacle = "`forward` does not return the end of one chain of layers"
    elif not obstacle and not isinstance(layers[0], Affine):
        obstacle = "`forward` does not begin with a linear layer"
    elif not obstacle and len(set(used)) < len(used):
        obstacle = "`forward` uses a parameter twice"
    elif not obstacle and not all(module.get_parameter(name).requires_grad for name in used):
        obstacle = "a layer is frozen"
    return Trace(layers, obstacle, frozenset(tracer.calls), output)
