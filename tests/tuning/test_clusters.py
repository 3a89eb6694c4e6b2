"""Real Ray, only ever started through `cluster()`."""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray  # imported first on purpose: it has then already read its settings

import torchclinic as tc


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def addresses(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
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
    with pytest.raises(ending), tc.tuning.cluster(num_cpus=1):
        home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote(), timeout=120)
        started = set(psutil.Process().children(recursive=True)) - earlier
        used = addresses(started)
        gcs = next(process for process in started if process.name() == "gcs_server")
        ray_home = Path(gcs.environ()["HOME"])
        assert (ray_home / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert gcs.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        with pytest.raises(tc.ClinicError, match="already running"), tc.tuning.cluster():
            pass
        raise ending

    assert used and all(address.is_loopback for address in used)
    assert home == environment["HOME"] and not list(Path(home).glob("*ray*"))
    assert not ray.is_initialized() and not ray_home.exists()
    assert not [process for process in started if is_alive(process)]
    for name in ("HOME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
        assert os.environ.get(name) == environment.get(name)


def test_an_address_is_joined_not_started(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with mock.patch.object(ray, "init") as init, tc.tuning.cluster():
        assert init.call_args.kwargs["address"] == "127.0.0.1:1"
        assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    refused = mock.patch.object(ray, "init", side_effect=ConnectionError("refused"))
    with refused, pytest.raises(tc.ClinicError, match="Cannot join"), tc.tuning.cluster():
        pass


@pytest.mark.parametrize(
    ("options", "words"),
    [({"num_cpus": -1}, "whole number"), ({"address": "127.0.0.1:1", "num_cpus": 1}, "its own")],
)
def test_bad_resources(options, words):
    with pytest.raises(tc.ClinicError, match=words), tc.tuning.cluster(**options):
        pass
