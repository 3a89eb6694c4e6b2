"""Watch `forward` run, and write down its graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchclinic._core.calling import feed
from torchclinic._core.containers import tensors_in
from torchclinic.ensemble.graph.calls import CALLS, LAYERS
from torchclinic.ensemble.graph.nodes import Graph, UnsupportedError
from torchclinic.ensemble.graph.recording import Recorder

_QUESTIONS = {"__len__", "device", "dim", "dtype", "ndim", "numel", "shape", "size"}
_QUESTIONS |= {"is_floating_point", "is_cuda", "ndimension"}


@dataclass(frozen=True)
class Trace:
    """`graph` is the whole computation, or else `obstacle` says what it cannot hold."""

    graph: Graph | None
    obstacle: str
    calls: frozenset[str]
    output: Any


class _Tracer(TorchFunctionMode):
    """Any call that is not known ends the graph, whatever becomes of its result."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.obstacle = recorder, ""
        self.calls: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "?")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "?")
        result = func(*args, **kwargs)
        self.calls[name] = None
        if name not in _QUESTIONS and not self.obstacle:
            self.obstacle = self._follow(name.strip("_"), func, args, kwargs, result)
        return result

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> str:
        if not torch.is_grad_enabled():
            return "`forward` has a part that autograd does not follow, or a backward of its own"
        is_torchs = (getattr(func, "__module__", None) or "torch").startswith("torch")
        if name not in CALLS or not is_torchs:
            return f"`forward` uses `{name}`, which the engine mlp does not know"
        try:
            self.recorder.record(CALLS[name], func, args, kwargs, result)
        except UnsupportedError as error:
            how = str(error) or "in a way that the engine mlp does not know"
            return f"`forward` uses `{name}` {how}"
        return ""


def trace(module: nn.Module, x: Any) -> Trace:
    recorder = Recorder(module, list(tensors_in(x)))
    with torch.enable_grad(), (tracer := _Tracer(recorder)):
        output = feed(module, x)
    graph, obstacle = None, tracer.obstacle
    if not obstacle:
        layers = dict.fromkeys(name.strip("_") for name in tracer.calls)
        try:
            graph = recorder.graph(output, tuple(name for name in layers if name in LAYERS))
        except UnsupportedError:
            obstacle = "`forward` does not return one tensor with a row for each sample"
    return Trace(graph, obstacle, frozenset(tracer.calls), output)
