"""The steps that wrappers add to a parameter's name, and names without them."""

from torch import nn

# Attributes under which torch's wrappers keep the model. In a key alone, any of them could also be
# the name of a real child.
WRAPPER_STEPS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)


def _is_wrapped(parent: nn.Module, step: str) -> bool:
    if step == "module":
        return isinstance(parent, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return step in WRAPPER_STEPS and len(parent._modules) == 1


def bare_name(model: nn.Module, name: str) -> str:
    """The name that a tensor or submodule of `model` would have if nothing had been wrapped."""
    module: nn.Module | None = model
    kept = []
    for step in name.split("."):
        # Some wrappers leave their own step out of a state dict's keys.
        while module is not None and step not in module._modules:
            module = next((m for s, m in module._modules.items() if _is_wrapped(module, s)), None)
        if module is None or not _is_wrapped(module, step):
            kept.append(step)
        module = None if module is None else module._modules[step]
    return ".".join(kept)


def bare_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter by its bare name. A tied one appears under each of its names."""
    named = nn.Module.named_parameters(model, remove_duplicate=False)
    return {bare_name(model, name): parameter for name, parameter in named}
