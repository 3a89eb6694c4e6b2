"""Canaries: each fails if Ray renames something private that we use, or changes what it does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchclinic as tc
from torchclinic._core import references
from torchclinic._core.compat import ray as compat

pytestmark = pytest.mark.slow
USED, UNUSED = [1], [2]


def store_of(trainable):
    (store,) = filter(compat.is_parameter_store, (e.held for e in references.edges(trainable)))
    return store


@pytest.fixture
def accelerators():
    """Ray chooses the make of GPU once for each process."""
    from ray._private import accelerators

    forget = vars(accelerators.get_accelerator_manager_for_resource).clear
    forget()
    yield accelerators
    forget()


def test_processors_are_counted():
    assert 1 <= compat.cpu_count() <= os.cpu_count()


def test_apples_gpu_is_counted(accelerators, monkeypatch):
    apple = accelerators.AppleGPUAcceleratorManager
    monkeypatch.setattr(apple, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(apple, "_is_metal_gpu_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert compat.gpu_count() == 1
    assert tc.tuning.preflight(lambda config: None, resources={"gpu": 1}).ok


def test_hidden_cards_are_not_counted(accelerators, monkeypatch):
    for manager in accelerators.get_all_accelerator_managers():
        count = 4 * (manager is accelerators.NvidiaGPUAcceleratorManager)
        monkeypatch.setattr(manager, "get_current_node_num_accelerators", lambda n=count: n)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert compat.gpu_count() == 4
    for visible, count in (("1,3", 2), ("", 0)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert compat.gpu_count() == count


def test_the_setting_for_other_machines_is_read_into_a_constant():
    code = "from torchclinic._core.compat.ray import *; print(allows_other_machines())"
    for setting, read in (("0", "False"), ("1", "True")):
        variables = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": setting}
        assert subprocess.check_output([sys.executable, "-c", code], env=variables).split() == [
            read.encode()
        ]


def test_the_token_can_be_forgotten():
    from ray._raylet import AuthenticationTokenLoader

    # That it works shows in tests/tuning/test_clusters.py, whose second cluster would hang.
    assert AuthenticationTokenLoader.instance().reset_cache() is None


def test_a_mode_set_in_the_block_is_forgotten(monkeypatch):
    from ray._raylet import AuthenticationMode, Config, get_authentication_mode

    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    before = get_authentication_mode()
    is_on = before == AuthenticationMode.TOKEN
    with compat.restoring_variables():
        os.environ["RAY_AUTH_MODE"] = "disabled" if is_on else "token"
        Config.initialize("")
        assert get_authentication_mode() != before
    assert "RAY_AUTH_MODE" not in os.environ and get_authentication_mode() == before


def test_resources_are_left_on_the_function():
    from ray import tune

    assert compat.declared_resources(lambda config: None) is None
    trainable = tune.with_resources(lambda config: None, {"cpu": 3})
    assert compat.declared_resources(trainable).bundles == [{"CPU": 3}]


def test_the_pickler_says_what_it_sends():
    class Local:
        pass

    assert compat.pickled_globals(lambda: [USED for _ in "a"]) == {"USED": USED}
    assert compat.pickled_globals(Local) == {}
    assert compat.pickled_globals(subprocess.run) is compat.pickled_globals(Path) is None


def test_a_real_search(tmp_path, monkeypatch):
    import ray
    from ray import tune

    def trial(config, small, large):
        tune.report({"cards": os.environ.get("CUDA_VISIBLE_DEVICES", "all")})

    def change(run, **options):
        return run(**{**options, "num_samples": 2})

    for name in ("CUDA_VISIBLE_DEVICES", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TUNE_MAX_LEN_IDENTIFIER", "3")  # after Tune's import, as `cluster` does
    given = {"small": "a", "large": bytes(2**17)}
    store = store_of(trainable := tune.with_parameters(trial, **given))
    assert compat.stored_parameters(store) == given

    with tc.tuning.cluster("local", num_cpus=1, num_gpus=1), compat.changing_searches(change):
        assert compat.stored_parameters(store) == {"small": "a"}
        folder = Path(ray._private.worker._global_node.get_temp_dir_path())
        assert (folder / "ray_bootstrap_config.yaml").exists()  # so `files_in` was heeded
        assert compat.allows_other_machines() is False
        assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
        results = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(tmp_path)),
        ).fit()

    assert compat.stored_parameters(store) == given  # `keeping_parameters` gave them back
    # `gpu-not-requested` and docs/tuning.md say that a trial which asks for no GPU sees them all.
    assert [result.metrics["cards"] for result in results] == ["all", "all"]
    folders = {Path(result.path).name for result in results}
    assert len(folders) == 2 and all(name.startswith("tri_2") for name in folders)
