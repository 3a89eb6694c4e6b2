"""What torch's optimizers and schedulers keep, for the topics that must check or move it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchclinic.plan import Plan
from torchclinic.report import ClinicError

# State with one entry for each entry of its parameter.
ELEMENTWISE = frozenset(
    {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
    | {"momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"}
)
# Adafactor's state, which is averaged over one dimension.
FACTORED = {"row_var": -1, "col_var": -2}
SHAPED = ELEMENTWISE | FACTORED.keys()
# A scheduler's lists with one entry for each parameter group.
PER_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


def held(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def wrong_shapes(state: Mapping[str, Any], parameter: Tensor) -> list[str]:
    """The entries of one parameter's state that cannot belong to it."""
    wrong = []
    for key, value in state.items():
        if not isinstance(value, Tensor) or is_lazy(parameter) or is_lazy(value):
            continue
        wanted = list(parameter.shape)
        if key in FACTORED and len(wanted) >= 2:
            wanted[FACTORED[key]] = 1
        if key in SHAPED and list(value.shape) != wanted:
            wrong.append(key)
    return wrong


def cut_state(state: Mapping[str, Any], plan: Plan, name: str, old: Tensor) -> dict[str, Any]:
    """The state of `old`, cut as `plan` cut the parameter `name`."""
    if wrong_shapes(state, old):
        return dict(state)

    def is_shaped(key: str, value: Any) -> bool:
        return isinstance(value, Tensor) and (key in SHAPED or value.shape == old.shape)

    return {k: plan.cut(name, v, old.shape) if is_shaped(k, v) else v for k, v in state.items()}


def nested_schedulers(scheduler: Any) -> Iterator[Any]:
    """A scheduler and those inside it, as in `SequentialLR` or a home-made warm-up."""
    found = [scheduler]
    for outer in found:
        yield outer
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, LRScheduler) and inner not in found:
                    found.append(inner)


def check_types(model: object, optimizer: object = ..., scheduler: object = None) -> None:
    """Refuse arguments in the wrong order, or of the wrong kind."""
    if not isinstance(model, torch.nn.Module):
        raise ClinicError(
            f"The model is a {type(model).__name__}, not an nn.Module. Pass the model itself, "
            "as the first argument."
        )
    if optimizer is not ... and not isinstance(optimizer, Optimizer):
        raise ClinicError(
            f"The optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer. Pass one "
            "optimizer, and any scheduler as `scheduler=`."
        )
    if scheduler is not None and not isinstance(getattr(scheduler, "optimizer", None), Optimizer):
        raise ClinicError(
            f"The scheduler is a {type(scheduler).__name__}, which holds no optimizer. Pass one "
            "from torch.optim.lr_scheduler."
        )
