"""Run a training step on fake tensors, which have shapes but no memory, and note every byte."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torchclinic._calling import accepts, feed, tensors_in
from torchclinic._state import preserved_random_state
from torchclinic.memory.tracking import Usage, Watcher, storages_in
from torchclinic.report import ClinicError

PARTS = ("parameters", "gradients", "optimizer state", "activations", "update scratch")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Diary(Usage):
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


class _CpuWatcher(Watcher):
    """oneDNN copies a convolution's tensors into a layout of its own, and the results back."""

    def __init__(self, diary: Diary) -> None:
        super().__init__(diary, None)
        self.diary = diary

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.convolution_backward.default and _is_copied(args[1]):
            y, x, w = (tensor.nbytes for tensor in args[:3])
            for_input, for_weight, _ = args[-1]
            self.diary.borrow(x * for_input + max(x + w + y, 2 * w) if for_weight else x + w + y)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.convolution.default and _is_copied(args[0]):
            self.diary.borrow(max(args[0].nbytes + args[1].nbytes, result.nbytes))
        return result


def _is_copied(x: Tensor) -> bool:
    return torch.backends.mkldnn.is_available() and x.dtype == torch.float32 and x.is_contiguous()


@dataclass(frozen=True)
class Rehearsal:
    model: nn.Module
    example: Any
    target: Any
    optimizer: Optimizer | Callable[..., Optimizer] | None
    loss: Callable[..., Tensor] | None
    autocast: torch.dtype | None
    for_cuda: bool
    with_gradients: bool

    @property
    def rows(self) -> int:
        return next((len(tensor) for tensor in tensors_in(self.example) if tensor.ndim), 1)

    @property
    def device(self) -> torch.device:
        # Backward on fake CUDA tensors needs a real card.
        return torch.device("cuda" if self.for_cuda and torch.cuda.is_available() else "cpu")

    def run(self, rows: int) -> tuple[dict[str, list[int]], dict[str, int]]:
        diary = Diary()
        watcher = Watcher(diary, None) if self.for_cuda else _CpuWatcher(diary)
        with (
            preserved_random_state(),
            torch.compiler.set_stance("force_eager"),
            torch.set_grad_enabled(self.with_gradients),
        ):
            counters = {id(b): b.item() for b in self.model.buffers() if _is_counter(b)}
            with FakeTensorMode(allow_non_fake_inputs=True), watcher:
                model, twins = self._fake_model(counters)
                optimizer = self._fake_optimizer(model, twins)
                diary.part = "activations"
                x, y = tree_map_only(
                    Tensor, lambda t: self._resized(t, rows), (self.example, self.target)
                )
                self._step(diary, model, optimizer, x, y, rows)
                return diary.later_step()

    def _step(
        self, diary: Diary, model: nn.Module, optimizer: Optimizer | None, x: Any, y: Any, rows: int
    ) -> None:
        diary.begin("forward", "activations")
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            value = self._loss_of(feed(model, x), y, rows)
        diary.label([*model.parameters(), *model.buffers()], "parameters")  # lazy ones exist now
        if not value.requires_grad:
            return
        diary.begin("backward", "activations")
        value.backward()
        diary.label((parameter.grad for parameter in model.parameters()), "gradients")
        if optimizer is not None:
            diary.begin("update", "update scratch")
            optimizer.step()
            diary.label(tensors_in(list(optimizer.state.values())), "optimizer state")

    def _loss_of(self, output: Any, y: Any, rows: int) -> Tensor:
        if self.loss is None:
            return sum(
                (t.sum() for t in tensors_in(output) if t.is_floating_point()), torch.zeros(())
            )
        if y is None and accepts(self.loss, 1):
            with _Resizer(lambda tensor: self._resized(tensor, rows)):
                return self.loss(output)
        if y is None:
            name = getattr(self.loss, "__name__", type(self.loss).__name__)
            if not isinstance(output, Tensor):
                raise ClinicError("The loss takes a target. Pass an example of one as `target=`.")
            y = torch.zeros_like(output)
            if name in ("cross_entropy", "CrossEntropyLoss", "nll_loss", "NLLLoss"):
                y = torch.zeros_like(output[:, 0], dtype=torch.long)
        return self.loss(output, y)

    def _resized(self, tensor: Tensor, rows: int) -> Tensor:
        if tensor.shape[:1] != (self.rows,) or rows == self.rows:
            return self._fake(tensor)
        return torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device=self.device)

    def _fake(self, tensor: Tensor) -> Tensor:
        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if tensor.ndim == 4 and tensor.stride(1) == 1 != tensor.stride(3):
            return torch.empty_like(fake, memory_format=torch.channels_last)
        return fake

    def _fake_model(self, counters: dict[int, Any]) -> tuple[nn.Module, dict[int, Any]]:
        twins: dict[int, Any] = {}
        for layer in self.model.modules():
            tables = (layer._parameters, layer._buffers, vars(layer))
            for tensor in tensors_in([list(table.values()) for table in tables]):
                if id(tensor) in twins:
                    continue
                if is_lazy(tensor):
                    raise ClinicError("The model has lazy layers with no size yet. Run it once.")
                if id(tensor) in counters:  # a constant, so that `.item()` still has an answer
                    twins[id(tensor)] = torch.tensor(counters[id(tensor)], dtype=tensor.dtype)
                elif isinstance(tensor, nn.Parameter):
                    twins[id(tensor)] = nn.Parameter(self._fake(tensor), tensor.requires_grad)
                else:
                    twins[id(tensor)] = self._fake(tensor)
            # The reader's hooks would put fakes into real lists. torch's own compute weights.
            for table in (getattr(layer, name) for name in _HOOK_TABLES):
                own = {k: h for k, h in table.items() if type(h).__module__.startswith("torch.")}
                twins[id(table)] = OrderedDict(own)
        return copy.deepcopy(self.model, twins), twins

    def _fake_optimizer(self, model: nn.Module, twins: dict[int, Any]) -> Optimizer | None:
        if self.optimizer is None:
            return None
        if isinstance(self.optimizer, Optimizer):
            groups = [
                {**group, "params": [twins[id(p)] for p in group["params"] if id(p) in twins]}
                for group in self.optimizer.param_groups
            ]
            if not any(group["params"] for group in groups):
                raise ClinicError(
                    "The optimizer holds none of this model's parameters. Pass the model's own "
                    "optimizer, or a class such as `torch.optim.Adam`."
                )
            kind = type(self.optimizer)
            known = inspect.signature(kind).parameters
            optimizer = kind(
                groups, **{k: v for k, v in self.optimizer.defaults.items() if k in known}
            )
        else:
            optimizer = self.optimizer(model.parameters())
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = self.for_cuda  # torch's default there
        return optimizer


def _is_counter(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.ndim == 0 and not tensor.is_meta


class _Resizer(TorchFunctionMode):
    """Fit the real labels that a loss function has captured to the batch size being rehearsed."""

    def __init__(self, resized: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.resized = resized

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def fitted(tensor: Tensor) -> Tensor:
            return tensor if isinstance(tensor, FakeTensor) else self.resized(tensor)

        args, kwargs = tree_map_only(Tensor, fitted, (args, kwargs or {}))
        return func(*args, **kwargs)
