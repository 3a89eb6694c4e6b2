"""Undo a load that fails after it has begun to write."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchclinic._optimizers import nested_schedulers
from torchclinic._snapshot import refill, restorer
from torchclinic.checkpoints import layout


@contextmanager
def all_or_nothing(model: nn.Module, optimizer: Optimizer | None, scheduler: Any) -> Iterator[None]:
    """If the block raises, or is interrupted, put everything back. The backup is on the CPU."""
    with ExitStack() as undo:
        for tensor in (*model.parameters(), *model.buffers()):
            undo.callback(restorer(tensor))
        for module in model.modules():
            # Load hooks may replace tensors and attributes, not only write into them.
            for table in (vars(module), module._parameters, module._buffers):
                undo.callback(refill, table, dict(table))
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
        if optimizer is not None:
            for part in (optimizer, *(nested_schedulers(scheduler) if scheduler else ())):
                undo.callback(refill, vars(part), dict(vars(part)))
            undo.callback(refill, optimizer.state, dict(optimizer.state))
            for group in optimizer.param_groups:
                undo.callback(group["params"].__setitem__, slice(None), list(group["params"]))
            undo.callback(layout.set_random_state, layout.random_state())
        yield
        undo.pop_all()
