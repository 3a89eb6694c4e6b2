"""The private parts of Ray. Importing this file does not import Ray."""

import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from torchclinic._core.environment import environment
from torchclinic._core.patching import swapped


def cpu_count() -> int:
    """As `ray.init()` would count them, within a container's limits."""
    with environment({"RAY_DISABLE_DOCKER_CPU_WARNING": "1"}):
        return importlib.import_module("ray._private.utils").get_num_cpus()


def gpu_count() -> int:
    """As `ray.init()` would count them: of any make, and whether or not torch can use them."""
    accelerators = importlib.import_module("ray._private.accelerators")
    # Only the one for GPUs is asked. That for TPUs may call a cloud's metadata service.
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    present = manager.get_current_node_num_accelerators()
    visible = manager.get_current_process_visible_accelerator_ids()
    return present if visible is None else min(present, len(visible))


def allows_other_machines() -> bool | None:
    """What Ray read from the environment at import. None if it keeps that elsewhere."""
    return _constants().get("ENABLE_RAY_CLUSTER")


def allow_other_machines(allow: bool) -> None:
    _constants()["ENABLE_RAY_CLUSTER"] = allow


def _constants() -> dict[str, Any]:
    return vars(importlib.import_module("ray._private.ray_constants"))


def files_in(folder: Path) -> dict[str, Any]:
    """The option of `ray.init` that says where its logs and sockets go."""
    return {"_temp_dir": str(folder)}


def forget_token() -> None:
    """Ray caches its access token for the life of the process, but each cluster has its own."""
    loader = getattr(importlib.import_module("ray._raylet"), "AuthenticationTokenLoader", None)
    if loader is not None:
        loader.instance().reset_cache()


@contextmanager
def restoring_variables() -> Iterator[None]:
    """Ray takes over `breakpoint()`, and 2.60 would go on asking for a token that is gone."""
    mode = os.environ.get("RAY_AUTH_MODE")
    with ExitStack() as afterwards, environment({}, ["PYTHONBREAKPOINT", "RAY_AUTH_MODE"]):
        try:
            yield
        finally:
            if os.environ.get("RAY_AUTH_MODE") != mode:  # Ray has cached it, so must read it again
                afterwards.callback(importlib.import_module("ray._raylet").Config.initialize, "")


def declared_resources(trainable: Any) -> Any:
    """What `tune.with_resources` left on a function, or None."""
    return getattr(trainable, "_resources", None)


def is_parameter_store(value: Any) -> bool:
    """`tune.with_parameters` keeps its arguments in one, which sends them by the object store."""
    return type(value).__name__ == "_ParameterRegistry"


def stored_parameters(store: Any) -> dict[str, Any]:
    """By name. Once Ray runs they are in its object store, and only small ones are fetched."""
    import ray
    from ray.experimental import get_local_object_locations

    found = dict(store.to_flush)
    if ray.is_initialized():
        places = get_local_object_locations(list(store.references.values()))
        for key, reference in store.references.items():
            if 0 < (places.get(reference, {}).get("object_size") or 0) < 2**16:
                found[key] = ray.get(reference)
    return {key.rpartition(">_")[2]: value for key, value in found.items()}


@contextmanager
def keeping_parameters() -> Iterator[None]:
    """Ray moves what `tune.with_parameters` was given into the first cluster, and forgets it."""
    hooks = getattr(sys.modules.get("ray._private.worker"), "_post_init_hooks", ())
    stores: list[Any] = [getattr(hook, "__self__", None) for hook in hooks]
    waiting = [(store, dict(store.to_flush)) for store in stores if is_parameter_store(store)]
    try:
        yield
    finally:
        for store, values in waiting:
            store.to_flush.update(values)


def pickled_globals(code: FunctionType | type) -> dict[str, Any] | None:
    """The globals that Ray's pickler sends with a function. None if it sends only a name.

    A class that is sent whole has none of its own.
    """
    from ray import cloudpickle

    reduced = cloudpickle.CloudPickler(io.BytesIO()).reducer_override(code)
    if reduced is NotImplemented:
        return None
    return {} if isinstance(code, type) else reduced[2][1]["__globals__"]


@contextmanager
def changing_searches(change: Callable[..., Any]) -> Iterator[None]:
    """Have `Tuner.fit()` call `change(run, **options)` where it would call `run(**options)`."""
    module = importlib.import_module("ray.tune.impl.tuner_internal")
    run = vars(module).get("run")
    with nullcontext() if run is None else swapped(module, "run", partial(change, run)):
        yield
