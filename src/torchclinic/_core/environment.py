"""Change environment variables for the length of a block."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(settings: Mapping[str, str], also_restore: Iterable[str] = ()) -> Iterator[None]:
    """Set these variables, then give each its earlier value or unset it again."""
    earlier = {name: os.environ.get(name) for name in (*settings, *also_restore)}
    try:
        os.environ.update(settings)
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
