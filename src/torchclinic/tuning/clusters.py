"""Start a Ray cluster that stays on loopback, or join one that exists."""

import importlib
import importlib.util
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torchclinic._environment import environment
from torchclinic.report import ClinicError

_MULTI_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, it applies on Linux too
_LOCAL_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", _MULTI_MACHINE: "0"}
_TUNE_SETTINGS = {
    # How often Tune notes what its trials have done. A killed driver loses at most this much.
    "TUNE_GLOBAL_CHECKPOINT_S": "2",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


@contextmanager
def cluster(
    address: str | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    logs: bool = False,
) -> Iterator[None]:
    """Run the block with Ray connected. Plain Ray Tune code goes inside.

    With no `address` and no `RAY_ADDRESS`, it starts a cluster on this machine that contacts
    nothing else, and ends its processes afterwards. `num_cpus` and `num_gpus` default to all.
    With an address it joins that cluster, and leaves it running.

    A search shows one line of progress. Ray's own log, and what trials print, are hidden unless
    `logs` is true. Trials' errors are always reported.
    """
    require_ray()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise ClinicError(
            "Ray is already running in this process. Leave the earlier `cluster()` block, or "
            "call `ray.shutdown()`, and try again."
        )
    for name, count in {"num_cpus": num_cpus, "num_gpus": num_gpus}.items():
        if count is not None and (not isinstance(count, int) or count < 0):
            raise ClinicError(f"{name} is {count!r}. Give a whole number, or None for all.")

    if address not in (None, "local") and (num_cpus, num_gpus) != (None, None):
        raise ClinicError(
            f"The cluster at {address} has its own resources. Leave out num_cpus and num_gpus, "
            'or start a cluster here with address="local".'
        )
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    options: dict[str, Any] = {"log_to_driver": logs, "logging_level": "info" if logs else "error"}
    if address == "local":
        connection = _local({**options, "num_cpus": num_cpus, "num_gpus": num_gpus})
    else:
        connection = _joined(address, options)
    settings = {name: os.environ.get(name, value) for name, value in _TUNE_SETTINGS.items()}
    with environment(settings), _reusable_parameters(), connection:
        from torchclinic.tuning.progress import compact_progress

        with nullcontext() if logs else compact_progress():
            yield


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ClinicError('Ray is not installed. Install it with `pip install "ray[tune]"`.')


@contextmanager
def _reusable_parameters() -> Iterator[None]:
    """Ray moves what `tune.with_parameters` was given into the first cluster, and forgets it."""
    hooks = getattr(sys.modules.get("ray._private.worker"), "_post_init_hooks", ())
    stores = [getattr(hook, "__self__", None) for hook in hooks]
    waiting = [(s, dict(s.to_flush)) for s in stores if type(s).__name__ == "_ParameterRegistry"]  # type: ignore[union-attr]
    try:
        yield
    finally:
        for store, values in waiting:
            vars(store)["to_flush"].update(values)


@contextmanager
def _joined(address: str, options: dict[str, Any]) -> Iterator[None]:
    import ray

    try:
        try:
            ray.init(address=address, **options)
        except (ConnectionError, ValueError) as error:
            raise ClinicError(
                f"Cannot join a Ray cluster at {address} ({error}). Check the address, or use "
                'address="local" to start a cluster here.'
            ) from error
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local(options: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_loopback_only())
        import ray

        # macOS's usual temporary folder is too long for the paths of Ray's sockets.
        parent = "/tmp" if sys.platform == "darwin" else None
        folder = tempfile.TemporaryDirectory(prefix="tc", dir=parent, ignore_cleanup_errors=True)
        home = Path(stack.enter_context(folder))
        # Without this file in its home, Ray asks cloud metadata services where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        home_variable = "USERPROFILE" if sys.platform == "win32" else "HOME"
        for_trials = {home_variable: str(Path.home())}
        for_trials["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        # Packages installed with `pip install --user` are found through the home folder.
        for_ray = {home_variable: str(home), "PYTHONUSERBASE": site.getuserbase()}
        if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
            for_trials["RAY_AUTH_TOKEN_PATH"] = str(_write_token(home))

        _forget_token()
        stack.callback(_forget_token)
        stack.callback(_shut_down, home)
        with environment(for_ray):
            ray.init(
                address="local",
                include_dashboard=False,
                runtime_env={"env_vars": for_trials},
                _temp_dir=str(home),
                **options,
            )
        yield


@contextmanager
def _loopback_only() -> Iterator[None]:
    """Ray reads its setting once, at import, so the value that it read is changed as well."""
    imported_earlier = "ray" in sys.modules
    by_default = os.environ.get(_MULTI_MACHINE, str(sys.platform == "linux")).lower()
    with environment(_LOCAL_SETTINGS):
        constants = vars(importlib.import_module("ray._private.ray_constants"))
        if imported_earlier and "ENABLE_RAY_CLUSTER" not in constants:
            raise ClinicError(
                "This version of Ray cannot be kept on loopback once it has been imported. "
                "Restart Python, and import Ray only inside the `cluster()` block."
            )
        earlier = (
            constants["ENABLE_RAY_CLUSTER"] if imported_earlier else by_default in ("1", "true")
        )
        constants["ENABLE_RAY_CLUSTER"] = False
        try:
            yield
        finally:
            constants["ENABLE_RAY_CLUSTER"] = earlier


def _write_token(home: Path) -> Path:
    """Ray would make its access token itself, but announce it in the reader's output."""
    path = home / ".ray" / "auth_token"
    path.parent.mkdir(mode=0o700)
    path.write_text(secrets.token_hex(32))
    path.chmod(0o600)
    return path


def _shut_down(home: Path) -> None:
    """`ray.shutdown()` returns while workers are still exiting, so see this cluster's out."""
    import psutil
    import ray

    ours = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(home) in argument for argument in child.cmdline()):
                ours += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ours, timeout=3)


def _forget_token() -> None:
    """Ray caches its access token for the life of the process, but each cluster has its own."""
    loader = getattr(importlib.import_module("ray._raylet"), "AuthenticationTokenLoader", None)
    if loader is not None:
        loader.instance().reset_cache()
