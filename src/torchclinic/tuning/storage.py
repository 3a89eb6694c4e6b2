"""Find out whether a folder can be written to."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def probe_in(folder: Path) -> Iterator[Path]:
    """An empty, closed file for the length of the block. Raises `OSError` if it cannot be made.

    On Windows, `tempfile` takes a folder's refusal for a clash of names, and keeps trying.
    """
    (path := folder / f".probe-{uuid.uuid4().hex[:8]}").touch(exist_ok=False)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)
