"""Prepares batches on threads, ahead of the step that takes them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
_THREADS = 3


def prefetched(tasks: Iterable[Callable[[], _Result]], count: int = _THREADS) -> Iterator[_Result]:
    """Yields the tasks' results in order, while up to `count` later tasks run."""
    with ThreadPoolExecutor(count, "shoehorn-load") as threads:
        running: deque[Future[_Result]] = deque()
        for task in tasks:
            running.append(threads.submit(task))
            if len(running) > count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
