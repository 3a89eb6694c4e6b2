"""Write a checkpoint that loads anywhere, whole or not at all."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchclinic._files import replacing
from torchclinic._optimizers import check_types
from torchclinic._tensors import has_values
from torchclinic._text import listed
from torchclinic._wrappers import bare_name
from torchclinic.checkpoints import layout
from torchclinic.checkpoints.reading import PathLike, as_path
from torchclinic.checkpoints.resuming import check_training_parts, group_names
from torchclinic.plan import Plan, require_plan
from torchclinic.report import ClinicError


def save(
    model: nn.Module,
    path: PathLike,
    *,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    plan: Plan | None = None,
    extra: Any = None,
) -> None:
    """Save the model under wrapper-free keys, with what a resume needs and any `extra`.

    An earlier file at `path` is replaced only once the new one is complete. The result opens with
    plain `torch.load(path, weights_only=True)`, and its weights are under "model". A model from
    `tc.pruning.shrink` knows its own `plan`, with which `load` reshapes a full-size one.
    """
    check_types(model)
    check_training_parts(model, optimizer, scheduler)
    path = as_path(path)
    if path.suffix == ".safetensors":
        raise ClinicError(
            "`save` writes torch's format, so name the file .pt. To get the weights alone as "
            "safetensors afterwards, run `torchclinic checkpoint fix IN.pt OUT.safetensors`."
        )
    checkpoint: dict[str, Any] = {layout.MARKER: layout.VERSION, "model": _bare_state(model)}
    parts = {
        "optimizer": None if optimizer is None else _state_by_name(model, optimizer),
        "scheduler": None if scheduler is None else scheduler.state_dict(),
        "classes": {"optimizer": type(optimizer).__name__, "scheduler": type(scheduler).__name__},
        "random": layout.random_state(),
        "plan": _plan_data(model, plan),
        "extra": extra,
    }
    checkpoint.update({name: layout.encode(part, name) for name, part in parts.items()})
    write(checkpoint, path)


def write(checkpoint: object, path: Path, *, overwrite: bool = True) -> None:
    with replacing(path, overwrite=overwrite) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # how torch's zip writer reports a write that failed
            cause = error.__context__
            raise (cause if isinstance(cause, OSError) else OSError(str(error))) from None


def _plan_data(model: nn.Module, plan: Plan | None) -> dict[str, Any] | None:
    require_plan(plan, model)
    if (chosen := plan or Plan.of(model)) is None:
        return None
    shapes = {
        bare_name(model, name).removesuffix("_orig"): list(tensor.shape)
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    wrong = [name for name in chosen.names() if shapes.get(name) != chosen.shapes(name)[-1]]
    if wrong and plan is not None:
        raise ClinicError(
            f"This model is not the result of the plan: {listed(wrong, 3)} differ. Save the model "
            "that `shrink` returned with it."
        )
    # A layer that was replaced after pruning is the caller's to build again.
    return chosen.without(wrong).to_dict()


def _bare_state(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    if empty := [key for key, v in state.items() if isinstance(v, Tensor) and not has_values(v)]:
        raise ClinicError(
            f"{listed(empty)} have no values yet. Run a lazy model once, or move one off the meta "
            "device, before you save it."
        )
    bare = OrderedDict(
        (bare_name(model, key), layout.encode(value, key)) for key, value in state.items()
    )
    # A wrapper and its model end up with one name. The model comes later, so its version wins.
    versions = getattr(state, "_metadata", {})
    vars(bare)["_metadata"] = {bare_name(model, name): entry for name, entry in versions.items()}
    return bare


def _state_by_name(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    saved, groups = optimizer.state_dict(), []
    names: dict[int, str] = {}
    for group, own in zip(saved["param_groups"], group_names(model, optimizer), strict=True):
        names.update(zip(group["params"], own, strict=True))
        groups.append({**{k: v for k, v in group.items() if k != "param_names"}, "params": own})
    return {
        "state": {names[i]: state for i, state in saved["state"].items()},
        "param_groups": groups,
    }
