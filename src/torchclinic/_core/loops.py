"""Follow a running loop through torch's global hooks, which change no model and no optimizer.

They also see an optimizer behind Accelerate's wrapper, and a layer that is made on the way.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchclinic._core.compat.autograd import running_node


class Loop:
    """Subclass it, and override the events that matter.

    `running` has the modules whose `forward` has begun and not ended, the innermost last.
    """

    def __init__(self) -> None:
        self.running: list[nn.Module] = []
        self.updating = False

    @property
    def backward_node(self) -> str:
        """The name of the autograd node whose backward is running, or ""."""
        return "" if (node := running_node()) is None else node.name()

    def before_forward(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None: ...

    def after_forward(self, layer: nn.Module) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...

    @contextmanager
    def following(self) -> Iterator[None]:
        self.running, self.updating = [], False
        with (
            warnings.catch_warnings(),
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            register_optimizer_step_pre_hook(self._start_update),
            register_optimizer_step_post_hook(self._end_update),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")
            yield

    def _enter(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.running.append(layer)
        self.before_forward(layer, inputs)

    def _leave(self, layer: nn.Module, *_: Any) -> None:
        del self.running[-1:]
        self.after_forward(layer)

    def _start_update(self, optimizer: Optimizer, *_: Any) -> None:
        self.updating = True
        self.before_update(optimizer)

    def _end_update(self, optimizer: Optimizer, *_: Any) -> None:
        self.updating = False
        self.after_update(optimizer)
