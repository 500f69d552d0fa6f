"""Batches, gathered ahead of time on a thread. They wait on the host, outside the budget."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from ._data import Split

Batch = tuple[NDArray[np.uint8], NDArray[np.int32]]

_BATCHES_AHEAD = 2


def shuffled(split: Split, batch_size: int, steps: int, seed: int) -> Iterator[Batch]:
    """Each epoch has an order of its own, and leaves out the images that don't fill a batch."""
    used = len(split) // batch_size * batch_size
    orders = (np.random.default_rng((seed, epoch)).permutation(len(split)) for epoch in count())
    batches = (row for order in orders for row in order[:used].reshape(-1, batch_size))
    return _prefetched(split, islice(batches, steps))


def in_order(split: Split, batch_size: int) -> Iterator[Batch]:
    """The last batch is filled up from the start, so that all have one shape."""
    starts = range(0, len(split), batch_size)
    return _prefetched(split, ((start + np.arange(batch_size)) % len(split) for start in starts))


def _prefetched(split: Split, batches: Iterable[NDArray[np.int64]]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "shoehorn-load") as thread:
        ahead: deque[Future[Batch]] = deque()
        for indices in batches:
            ahead.append(thread.submit(split.take, indices))
            if len(ahead) > _BATCHES_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
