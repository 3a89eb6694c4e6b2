import os
import stat
import sys
from pathlib import Path

import pytest

import torchclinic as tc
from torchclinic._core.files import as_path, decode_text, replacing

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")


def write(path, data=b"new"):
    with replacing(Path(path)) as file:
        file.write(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_text_as_windows_saves_it(encoding):
    assert decode_text("Error: naïve\r\n".encode(encoding)) == "Error: naïve\r\n"


def test_a_rotated_log_and_another_code_page_still_read():
    assert decode_text(bytes(9) + "Error: é.".encode("cp1252")) == "Error: \ufffd."


@on_posix
def test_a_private_file_is_private_while_it_is_written():
    write("file")
    os.chmod("file", 0o640)
    with replacing(Path("file")) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert stat.S_IMODE(os.stat("file").st_mode) == 0o640


def test_a_read_only_file_is_kept():
    write("file", b"old")
    os.chmod("file", 0o444)
    with pytest.raises(tc.ClinicError, match="read-only"):
        write("file")
    assert Path("file").read_bytes() == b"old" and os.listdir() == ["file"]


@on_posix
@pytest.mark.parametrize("name", ["a" * 250, "\U0001f600" * 62])
def test_a_long_name(name):
    write(name)
    assert os.listdir() == [name]


@on_posix
def test_a_loop_of_links_is_refused_and_the_path_stays_text():
    os.symlink("\x1b[2J", "\x1b[2J")
    with pytest.raises(tc.ClinicError, match=r"Cannot write \\x1b\[2J \(Too many levels"):
        write("\x1b[2J")


def test_paths():
    assert as_path("~/a") == Path.home() / "a"
    for wrong in (3, "a\0b"):
        with pytest.raises(tc.ClinicError):
            as_path(wrong)
