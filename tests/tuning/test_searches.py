"""Real searches that lose a node or their driver, and one watched for any outside contact."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).with_name("searches.py")
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
IN_A_NAMESPACE = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]


@pytest.fixture
def home(monkeypatch):
    """Short, because Ray's sockets go in it."""
    parent = "/tmp" if sys.platform == "darwin" else None
    with tempfile.TemporaryDirectory(prefix="h", dir=parent, ignore_cleanup_errors=True) as folder:
        for name in ("HOME", "USERPROFILE", "TMPDIR"):
            monkeypatch.setenv(name, folder)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        yield Path(folder)


@contextmanager
def started(name, prefix=()):
    with Path("log").open("w") as log:
        command = [*prefix, sys.executable, PROGRAM, name, os.getcwd()]
        driver = psutil.Popen(command, stdout=log, stderr=log)
    try:
        yield driver
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*driver.children(recursive=True), driver]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def run(name, prefix=()):
    with started(name, prefix) as driver:
        assert driver.wait(400) == 0, Path("log").read_text()
    return json.loads(Path("found.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.2)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.skipif(sys.platform == "win32", reason="Ray does not support its test clusters there")
def test_a_search_outlives_its_worker_node(home, monkeypatch):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    found = run("two_nodes")
    assert [(trial["step"], trial["total"]) for trial in found["trials"]] == [(6, 6)] * 4
    assert any(trial["start"] for trial in found["trials"]) and not found["errors"]
    assert found["both"] and found["left_running"] and found["found"] == ["resources-unavailable"]


def test_a_search_outlives_its_driver(home):
    def has_noted_the_checkpoint():
        states = [path.read_text() for path in Path("search").glob("experiment_state*.json")]
        return any(re.search(r'"step\\": 3', state) for state in states)

    with started("doomed") as driver:
        wait_until(lambda: list(Path().glob("stalled-*")) and has_noted_the_checkpoint())
        cluster = driver.children(recursive=True)
        driver.kill()
    try:
        wait_until(lambda: all(map(is_gone, cluster)))
    finally:
        for process in cluster:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    trials = run("resumed")["trials"]
    ranks = [len(list(Path().glob(f"*-{n}"))) for n in range(3)]  # began, and stalled too
    fresh, kept, continued = (trials[ranks.index(rank)] for rank in range(3))
    assert [trial["step"] for trial in (kept, continued, fresh)] == [6, 6, 6]
    assert kept["node"] != continued["node"] == fresh["node"]
    assert (continued["start"], fresh["start"]) == (3, 0)


def test_a_local_search_is_quiet_and_contacts_only_loopback(home):
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "calls", "-e", "connect,sendto"]
    can_watch = shutil.which("unshare") and shutil.which("strace")
    can_watch = can_watch and subprocess.run([*IN_A_NAMESPACE, *tracer, "true"]).returncode == 0
    found = run("local", [*IN_A_NAMESPACE, *tracer] if can_watch else [])
    assert found["found"] == {
        "resources-unavailable": ["CPU"],
        "module-not-found": ["late_module"],
        "relative-path": ["early/early_module.py"],
    }
    lines = [line for line in Path("log").read_text().splitlines() if line and "strace" not in line]
    assert lines[-1] == "2 of 2 trials finished" and all("finished" in line for line in lines)
    if not can_watch:
        pytest.skip("watching the network needs strace, and a network namespace")
    named = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', Path("calls").read_text())
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in named}
    assert addresses and all(address.is_loopback for address in addresses), addresses
