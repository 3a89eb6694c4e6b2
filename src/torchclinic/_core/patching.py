"""Swap an attribute for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def swapped(holder: object, name: str, value: object) -> Iterator[None]:
    """An attribute that `holder` only inherits is inherited again afterwards."""
    getattr(holder, name)  # a name that a release has dropped must fail, not be added unused
    earlier = dict(vars(holder))
    setattr(holder, name, value)
    try:
        yield
    finally:
        if name in earlier:
            setattr(holder, name, earlier[name])
        else:
            delattr(holder, name)
