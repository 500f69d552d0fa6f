"""A classifier's data set: its training and test splits, a held-out share, and synthetic data."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoehorn.convert import DataError

_IMAGES_IN_FINGERPRINT = 256


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images, in one or more shards that are usually memory-mapped."""

    shards: Sequence[NDArray[np.uint8]]
    labels: NDArray[np.int32]
    positions: NDArray[np.int64] | None = None
    """Where its images are in the shards, if it has only some of them."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shards[0].shape[1:])

    def take(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
        """These images, as `(N, C, H, W)`, and their labels."""
        positions = indices if self.positions is None else self.positions[indices]
        if len(self.shards) == 1:
            return np.asarray(self.shards[0])[positions], self.labels[indices]
        starts = np.cumsum([0, *map(len, self.shards)])
        shard_of = np.searchsorted(starts, positions, "right") - 1
        images = np.empty((len(positions), *self.shards[0].shape[1:]), np.uint8)
        for shard in np.unique(shard_of):
            rows = shard_of == shard
            images[rows] = self.shards[shard][positions[rows] - starts[shard]]
        return images, self.labels[indices]

    def fingerprint(self) -> int:
        """A checksum of all the labels and a sample of the images, whatever the sharding."""
        some = np.linspace(0, len(self) - 1, _IMAGES_IN_FINGERPRINT, dtype=np.int64)
        return zlib.crc32(self.take(some)[0].data, zlib.crc32(self.labels.data))


@dataclass(frozen=True, eq=False)
class DataSet:
    train: Split
    test: Split
    classes: Sequence[str]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.train.shards[0].shape[1:]
        return channels, height, width

    def holding_out(self, share: float) -> "DataSet":
        """The data set whose test split is that share of this one's training images."""

        def subset(positions: NDArray[np.int64]) -> Split:
            return Split(self.train.shards, self.train.labels[positions], positions)

        held_out, rest = held_out_indices(len(self.train), share)
        return DataSet(subset(rest), subset(held_out), self.classes)


def held_out_indices(count: int, share: float) -> list[NDArray[np.int64]]:
    """The indices of the held-out share and of the rest. The run's seed has no effect on them."""
    order = np.random.default_rng(0).permutation(count)
    return [np.sort(part) for part in np.split(order, [max(1, round(share * count))])]


def synthetic_data(
    shape: tuple[int, int, int], classes: int, batch_size: int, seed: int
) -> DataSet:
    """Noise with random labels: eight batches to train on and one to test."""
    rng = np.random.default_rng(seed)

    def split(count: int) -> Split:
        try:
            images = rng.integers(0, 256, (count, *shape), np.uint8)
        except MemoryError:
            raise DataError(f"{count:,} images don't fit in memory.\nLower --batch-size.") from None
        return Split([images], rng.integers(0, classes, count, np.int32))

    return DataSet(split(8 * batch_size), split(batch_size), list(map(str, range(classes))))
