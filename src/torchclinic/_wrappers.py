"""The steps that wrappers add to a parameter's name, and names without them."""

from itertools import islice

from torch import nn

# How torch's wrappers show in the keys of saved files. In a key alone, any of them could also be
# the name of a real child.
WRAPPER_STEPS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)


def _wrapped(parent: nn.Module) -> tuple[str, nn.Module] | None:
    """The step to the model inside a wrapper, and that model."""
    if isinstance(parent, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module", parent.module
    children = list(islice(parent.named_children(), 2))
    is_wrapper = len(children) == 1 and children[0][0] in WRAPPER_STEPS - {"module"}
    return children[0] if is_wrapper else None


def _child(parent: nn.Module, step: str) -> nn.Module | None:
    try:
        child = nn.Module.__getattr__(parent, step)  # a wrapper's own would ask its model
    except AttributeError:
        return None
    return child if isinstance(child, nn.Module) else None


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `DataParallel`, DDP and `torch.compile`."""
    while (inside := _wrapped(model)) is not None:
        model = inside[1]
    return model


def bare_name(model: nn.Module, name: str) -> str:
    """The name that a tensor or submodule of `model` would have if nothing had been wrapped."""
    steps = name.split(".")
    if WRAPPER_STEPS.isdisjoint(steps):
        return name
    module: nn.Module | None = model
    kept = []
    for step in steps:
        # Some wrappers leave their own step out of a state dict's keys.
        while module is not None and _child(module, step) is None:
            module = inside[1] if (inside := _wrapped(module)) else None
        inside = None if module is None or step not in WRAPPER_STEPS else _wrapped(module)
        if inside is None or inside[0] != step:
            kept.append(step)
        module = None if module is None else _child(module, step)
    return ".".join(kept)


def bare_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter by its bare name. A tied one appears under each of its names."""
    named = nn.Module.named_parameters(model, remove_duplicate=False)
    return {bare_name(model, name): parameter for name, parameter in named}
