"""What `make setup` does on other machines. pip itself is not run."""

import platform
import subprocess
import sys
from pathlib import Path

import install_course
import pytest


@pytest.fixture
def install(monkeypatch):
    """Runs the script as on a given machine, and returns each call of pip with its constraints."""

    def run_script(system="Linux", machine="x86_64", macos="", failing="nothing"):
        calls = []

        def run(command, check=False, **options):
            words = " ".join(map(str, command))
            if "--constraint" in command:
                calls.append((words, Path(command[command.index("--constraint") + 1]).read_text()))
            result = subprocess.CompletedProcess(command, int(failing in words))
            return result.check_returncode() if check else result

        monkeypatch.setattr(sys, "argv", ["install_course.py", "--venv", "new"])
        monkeypatch.setattr(subprocess, "run", run)
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(platform, "mac_ver", lambda: (macos, (), machine))
        install_course.main()
        return calls

    return run_script


def test_an_intel_mac_is_told_before_anything_is_installed(install):
    with pytest.raises(SystemExit, match=r"Intel Mac.*Colab"):
        install("Darwin", "x86_64", "15.1", failing="venv")


def test_only_an_older_macos_may_choose_its_torch(install, capsys):
    pinned = set(install("Darwin", "arm64", "14.0")[0][1].splitlines())
    assert pinned == set(install()[0][1].splitlines()) and not capsys.readouterr().out
    freed = pinned - set(install("Darwin", "arm64", "13.6.1")[0][1].splitlines())
    assert {line.split("==")[0] for line in freed} == {"torch", "torchvision"}
    assert "gets torch 2.11" in capsys.readouterr().out


def test_no_compiler_is_needed(install):
    assert install()[-1][0].endswith("[bohb]")
    assert install(failing="[bohb]")[-1][0].endswith("--no-deps hpbandster")


def test_any_other_failure_ends_it(install):
    with pytest.raises(SystemExit, match="not installed"):
        install(failing="[lab")
