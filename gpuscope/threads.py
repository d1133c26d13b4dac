"""Threads for work that NumPy and the compiled loops do without the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# On shorter columns NumPy hardly leaves the GIL, and two threads only take turns.
WORTH_A_THREAD = 20_000


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(function: Callable[[T], R], items: Iterable[T], most: int = 4) -> list[R]:
    """Results come in the items' order.

    Each thread keeps the memory that it frees for itself, so there are few, and the caller is one of them.
    """
    items = list(items)
    if not (helpers := min(cores(), most, len(items) or 1) - 1):
        return list(map(function, items))
    with ThreadPoolExecutor(helpers, "gpuscope") as pool:
        futures = [pool.submit(function, item) for item in items]
        try:
            own = {at: function(items[at]) for at, future in enumerate(futures) if future.cancel()}
            return [own[at] if at in own else future.result() for at, future in enumerate(futures)]
        finally:
            pool.shutdown(cancel_futures=True)


def both(here: Callable[[], T], beside: Callable[[], R], rows: int) -> tuple[T, R]:
    """Runs the first on this thread, and the second meanwhile if they work on many `rows`."""
    if rows < WORTH_A_THREAD:
        return here(), beside()
    with ThreadPoolExecutor(1, "gpuscope") as pool:
        other = pool.submit(beside)
        return here(), other.result()
