"""Write a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchclinic.report import ClinicError


@contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that takes the place of `path` only if the block succeeds."""
    target = path.resolve()  # write through a symbolic link, not over it
    if not overwrite and os.path.lexists(path):
        raise ClinicError(f"{path} exists already. Choose another name, or pass --force.")
    if target.exists() and not target.is_file():
        raise ClinicError(f"{path} is not a regular file. Give the name of a file to write.")
    temporary = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            target.touch(exist_ok=False)  # in case it appeared while we were writing
        elif target.is_file():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    except OSError as error:
        raise ClinicError(
            f"Cannot write {path} ({error.strerror or error}), so it was left as it was. Check "
            "that its folder exists, that you may write there, and that the disk has room."
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
