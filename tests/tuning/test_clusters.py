"""Real Ray, only ever started through `cluster()`."""

import ipaddress
import os
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray  # imported first on purpose: it has then already read its settings

import torchclinic as tc
from torchclinic.tuning import clusters

pytestmark = pytest.mark.slow
HOME = "USERPROFILE" if sys.platform == "win32" else "HOME"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def addresses(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            # Colab's psutil has only the older name.
            for connection in (getattr(process, "net_connections", None) or process.connections)():
                found |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    return {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in found}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


# Two clusters in one process, which also shows that the first leaves no stale token behind.
@pytest.mark.parametrize("ending", [ValueError, KeyboardInterrupt])
def test_a_local_cluster_is_private_and_leaves_nothing(ending):
    environment, earlier = dict(os.environ), set(psutil.Process().children(recursive=True))
    (twin := random.Random()).setstate(random.getstate())
    with pytest.raises(ending), tc.tuning.cluster(num_cpus=1):
        assert random.random() == twin.random()
        home = ray.get(ray.remote(lambda: os.environ[HOME]).remote(), timeout=120)
        started = set(psutil.Process().children(recursive=True)) - earlier
        used = addresses(started)
        gcs = next(process for process in started if "gcs_server" in process.name())
        ray_home = Path(gcs.environ()[HOME])
        assert (ray_home / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert gcs.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        with pytest.raises(tc.ClinicError, match="already running"), tc.tuning.cluster():
            pass
        raise ending

    assert random.random() == twin.random()
    assert used and all(address.is_loopback for address in used)
    assert home == environment[HOME] and not list(Path(home).glob("*ray*"))
    assert not ray.is_initialized() and not ray_home.exists()
    assert not [process for process in started if is_alive(process)]
    changed = {name for name, _ in os.environ.items() ^ environment.items()}
    assert changed <= {"RAY_CLIENT_MODE", "CRC32C_SW_MODE"}  # defaults that imports write down


def test_ctrl_c_works_after_a_search_and_the_readers_own_handler_stays(tmp_path):
    from ray import tune

    def mine(number, frame):
        pass

    on_terminate = signal.getsignal(signal.SIGTERM)
    run_config = tune.RunConfig(storage_path=str(tmp_path))
    with tc.tuning.cluster(num_cpus=1):
        tune.Tuner(lambda config: {"score": 1}, run_config=run_config).fit()
        on_abort = signal.signal(signal.SIGABRT, mine)

    assert signal.signal(signal.SIGABRT, on_abort or signal.SIG_DFL) is mine
    assert signal.getsignal(signal.SIGTERM) == on_terminate
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_an_address_is_joined_not_started(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(ray, "init", (options := {}).update)
    with tc.tuning.cluster():
        assert options["address"] == "127.0.0.1:1"
        assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ

    def refuse(**options):
        raise ConnectionError("refused")

    monkeypatch.setattr(ray, "init", refuse)
    with pytest.raises(tc.ClinicError, match="Cannot join"), tc.tuning.cluster():
        pass


@pytest.mark.parametrize(
    ("system", "given", "used"),
    [("win32", None, "24"), ("win32", "50", "50"), ("linux", None, None)],
)
def test_trial_folders_get_short_names_on_windows(system, given, used, monkeypatch):
    monkeypatch.setattr(clusters, "sys", SimpleNamespace(platform=system, modules=sys.modules))
    monkeypatch.delenv(name := "TUNE_MAX_LEN_IDENTIFIER", raising=False)
    if given:
        monkeypatch.setenv(name, given)
    monkeypatch.setattr(ray, "init", lambda **options: None)
    with tc.tuning.cluster("127.0.0.1:1"):
        assert os.environ.get(name) == used
    assert os.environ.get(name) == given


@pytest.mark.parametrize(
    ("options", "words"),
    [({"num_cpus": -1}, "whole number"), ({"address": "127.0.0.1:1", "num_cpus": 1}, "its own")],
)
def test_bad_resources(options, words):
    with pytest.raises(tc.ClinicError, match=words), tc.tuning.cluster(**options):
        pass
