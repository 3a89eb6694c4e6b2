"""Tell running out of memory from every other error."""

import re
from collections.abc import Callable

import torch

_WORDS = re.compile(
    r"out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory|_STATUS_ALLOC_FAILED"
)


def fits(work: Callable[[], object]) -> bool:
    """Run `work`. The error is gone when this returns, and so are the tensors in its traceback."""
    try:
        work()
    except (torch.OutOfMemoryError, MemoryError):
        return False
    except RuntimeError as error:
        if _WORDS.search(str(error)):
            return False
        raise
    return True


def empty_cache() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
