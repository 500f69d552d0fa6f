"""Prepares batches on threads, ahead of the step that takes them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Made = TypeVar("_Made")
_THREADS = 3


def prefetched(tasks: Iterable[Callable[[], _Made]], count: int = _THREADS) -> Iterator[_Made]:
    """Their results in order, with `count` of them in the making."""
    with ThreadPoolExecutor(count, "shoehorn-load") as threads:
        begun: deque[Future[_Made]] = deque()
        for task in tasks:
            begun.append(threads.submit(task))
            if len(begun) > count:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
