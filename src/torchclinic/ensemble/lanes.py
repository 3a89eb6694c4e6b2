"""Train blocks in two threads at once, each with half of torch's threads.

A block's kernels are too short to share well among cores: the cores wait for each other after each
one, and pass its tensors between their caches. More lanes would queue for Python's global lock.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from torchclinic._core.interrupts import uninterrupted

Spread = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def in_turn(work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    return list(map(work, jobs))


@contextmanager
def two_lanes() -> Iterator[Spread]:
    """Gives a function like `in_turn`. Until the block ends, this thread has half the threads."""
    if (threads := torch.get_num_threads()) < 2:
        yield in_turn
        return
    has_failed = False

    def spread(work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
        other = pool.submit(lambda: [work(job) for job in jobs[1::2] if not has_failed])
        results: list[Any] = [None] * len(jobs)
        results[::2] = in_turn(work, jobs[::2])
        results[1::2] = other.result()
        return results

    with ThreadPoolExecutor(1, "torchclinic") as pool:
        try:
            pool.submit(_use_threads, threads // 2).result()
            _use_threads(threads - threads // 2)
            with ThreadPoolExecutor(1) as another:  # the last call is what new threads start with
                another.submit(_use_threads, threads)
            yield spread
        finally:
            has_failed = True
            with uninterrupted():
                torch.set_num_threads(threads)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call resets its count
    torch.set_num_threads(count)
