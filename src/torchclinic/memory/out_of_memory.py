"""Tell running out of memory from every other error."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_WORDS = re.compile(
    r"out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory|_STATUS_ALLOC_FAILED"
    r"|Invalid buffer size: |ErrorOutOfMemory"  # Apple's, beside "MPS backend out of memory"
    r"|OUT_OF_DEVICE_MEMORY"  # Intel's
)


_latest_refusal = deque([""], maxlen=1)


def simulated(message: str) -> torch.OutOfMemoryError:
    _latest_refusal.append(message)
    return torch.OutOfMemoryError(message)


@contextmanager
def unmasked() -> Iterator[None]:
    """TorchScript turns a simulated error into a RuntimeError that has lost its message."""
    earlier = _latest_refusal[0]
    try:
        yield
    except RuntimeError as error:
        if _latest_refusal[0] is not earlier and re.search(
            r"(?s)TorchScript.*Error:\s*$", str(error)
        ):
            raise torch.OutOfMemoryError(_latest_refusal[0]) from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_WORDS.search(str(error)))


def fits(work: Callable[[], object]) -> bool:
    """Run `work`. The error is gone when this returns, and so are the tensors in its traceback."""
    try:
        with unmasked():
            work()
    except Exception as error:
        if is_out_of_memory(error):
            return False
        raise
    return True
