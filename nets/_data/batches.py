"""Batches, gathered ahead of time on threads. They wait on the host, outside the budget."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .._models import Recipe
from .datasets import Split
from .prefetch import prefetched

Batch = tuple[NDArray[np.uint8], NDArray[np.int32]]

# A thread takes the GIL from the one that launches the steps, so small batches are made together.
_BYTES_AT_ONCE = 4 << 20


def shuffled_batches(
    split: Split, recipe: Recipe, steps: range, seed: int, rows: NDArray[np.int64] | None = None
) -> Iterator[Batch]:
    """The training batches of these steps. Each epoch is shuffled anew, and drops its remainder.

    A batch depends only on the seed and its step's number, so a run can resume at any step.
    `rows` selects the rows of each batch that this process needs.
    """
    if rows is None:
        rows = np.arange(recipe.batch_size)
    size, steps_per_epoch = len(rows), len(split) // recipe.batch_size
    at_once = max(1, _BYTES_AT_ONCE // (size * split.image_bytes))

    def tasks() -> Iterator[Callable[[], Batch]]:
        for epoch in range(steps.start // steps_per_epoch, -(-steps.stop // steps_per_epoch)):
            order, corners, flipped = _epoch_draws(len(split), recipe, seed, epoch)
            first = epoch * steps_per_epoch
            stop = min(steps.stop - first, steps_per_epoch)
            for start in range(max(steps.start - first, 0), stop, at_once):
                batches = np.arange(start, min(start + at_once, stop))
                at = (batches[:, None] * recipe.batch_size + rows).reshape(-1)
                yield partial(_augmented, split, order[at], recipe.crop, corners[at], flipped[at])

    for images, labels in prefetched(tasks()):
        for start in range(0, len(labels), size):
            yield images[start : start + size], labels[start : start + size]


def ordered_batches(split: Split, batch_size: int) -> Iterator[Batch]:
    """The batches for a test. The last is padded with the first images, so all have one shape."""
    rows, starts = np.arange(batch_size), range(0, len(split), batch_size)
    return prefetched(partial(split.take, (start + rows) % len(split)) for start in starts)


@lru_cache(2)
def _epoch_draws(count: int, recipe: Recipe, seed: int, epoch: int) -> tuple[NDArray[Any], ...]:
    """An epoch's random choices: the images' order, each crop's corner, and which are flipped."""
    rng = np.random.default_rng((seed, epoch))
    order, corners = rng.permutation(count), rng.integers(0, 2 * recipe.crop + 1, (count, 2))
    return order, corners, rng.integers(0, 1 + recipe.flip, count, bool)


def _augmented(
    split: Split,
    indices: NDArray[np.int64],
    margin: int,
    corners: NDArray[np.int64],
    flipped: NDArray[np.bool_],
) -> Batch:
    """Reads the images, crops each at its corner after padding by `margin`, and flips some."""
    images, labels = split.take(indices)
    if margin:
        padded = np.pad(images, [(0, 0)] * 2 + [(margin, margin)] * 2, "reflect")
        windows = sliding_window_view(padded, images.shape[2:], (2, 3))  # type: ignore
        images = np.ascontiguousarray(
            windows[np.arange(len(images)), :, corners[:, 0], corners[:, 1]]
        )
    if flipped.any():
        images[flipped] = images[flipped, :, :, ::-1]
    return images, labels
