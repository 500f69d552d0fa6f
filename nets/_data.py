"""Finds the data set in a converter's folder, and checks that its files go together."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoehorn.convert import DataError, read_images, read_labels
from shoehorn.convert._classes import MOST_CLASSES, read_classes

_IMAGES_NAME = re.compile(
    r"(?:(?P<set>[^.].*)_)?(?P<split>train|test|val)_(?P<kind>image|data)(?:_(?P<shard>\d+))?\.bin"
)
_IMAGES_IN_FINGERPRINT = 256
_CONVERT_AGAIN = "Convert the data again."


@dataclass(frozen=True, eq=False)
class Split:
    shards: Sequence[NDArray[np.uint8]]
    labels: NDArray[np.int32]
    places: NDArray[np.int64] | None = None
    """Where its images are in the shards, if it has only some of them."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shards[0].shape[1:])

    def take(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
        """These images, as `(N, C, H, W)`, and their labels."""
        places = indices if self.places is None else self.places[indices]
        if len(self.shards) == 1:
            return np.asarray(self.shards[0])[places], self.labels[indices]
        starts = np.cumsum([0, *map(len, self.shards)])
        shard_of = np.searchsorted(starts, places, "right") - 1
        images = np.empty((len(places), *self.shards[0].shape[1:]), np.uint8)
        for shard in np.unique(shard_of):
            rows = shard_of == shard
            images[rows] = self.shards[shard][places[rows] - starts[shard]]
        return images, self.labels[indices]

    def fingerprint(self) -> int:
        """Of all the labels and some of the images, however they are cut into shards."""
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
        """Tests on that share of its training images."""
        test, train = (
            Split(self.train.shards, self.train.labels[places], places)
            for places in held_out(len(self.train), share)
        )
        return DataSet(train, test, self.classes)


def held_out(count: int, share: float) -> list[NDArray[np.int64]]:
    """The places of that share of the images, and of the rest, whatever the run's seed."""
    order = np.random.default_rng(0).permutation(count)
    return [np.sort(part) for part in np.split(order, [max(1, round(share * count))])]


def synthetic(shape: tuple[int, int, int], classes: int, batch_size: int, seed: int) -> DataSet:
    """Noise with random labels: eight batches to train on and one to test."""
    rng = np.random.default_rng(seed)

    def split(count: int) -> Split:
        try:
            images = rng.integers(0, 256, (count, *shape), np.uint8)
        except MemoryError:
            raise DataError(f"{count:,} images don't fit in memory.\nLower --batch-size.") from None
        return Split([images], rng.integers(0, classes, count, np.int32))

    return DataSet(split(8 * batch_size), split(batch_size), list(map(str, range(classes))))


def open_folder(folder: Path) -> DataSet:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.\nName a converter's output, or synthetic.")
    found = [match for path in folder.iterdir() if (match := _IMAGES_NAME.fullmatch(path.name))]
    # A converter's own files take precedence over what convert_jpeg may have put beside them.
    found = [match for match in found if match["kind"] == "image"] or found
    if len(sets := sorted({match["set"] or "train" for match in found})) > 1:
        raise DataError(
            f"{folder} holds several data sets: {', '.join(sets)}.\n"
            "Convert each into a folder of its own."
        )
    tested = next((s for s in ("test", "val") if any(m["split"] == s for m in found)), "test")
    paths = {name: _shard_paths(folder, name, found) for name in ("train", tested)}
    images = {path: read_images(path) for path in paths["train"] + paths[tested]}
    first = paths["train"][0]
    for path, shard in images.items():
        if shard.shape[1:] != images[first].shape[1:]:
            raise DataError(
                f"{path} has images of the shape {shard.shape[1:]}, and {first.name} has "
                f"{images[first].shape[1:]}.\n{_CONVERT_AGAIN}"
            )

    names = read_classes(folder)
    labels = {path: _labels(path, len(images[path]), len(names) or MOST_CLASSES) for path in images}
    train, test = (
        Split([images[path] for path in split], np.concatenate([labels[path] for path in split]))
        for split in paths.values()
    )
    for split, (path, *_) in zip((train, test), paths.values(), strict=True):
        if not len(split):
            raise DataError(f"{path} has no images.\n{_CONVERT_AGAIN}")
    highest = max(train.labels.max(), test.labels.max())
    return DataSet(train, test, names or list(map(str, range(highest + 1))))


def _shard_paths(folder: Path, split: str, found: Sequence[re.Match[str]]) -> list[Path]:
    shards = sorted((int(m["shard"] or 0), m.string) for m in found if m["split"] == split)
    if not shards:
        raise DataError(
            f"{folder} has no *_{split}_image*.bin.\n"
            "Name a converter's output. With convert_jpeg, use the prefixes train and test."
        )
    for expected, (number, name) in enumerate(shards):
        if number != expected:
            raise DataError(
                f"{folder} has {name} where {split} shard {expected} should be.\n{_CONVERT_AGAIN}"
            )
    return [folder / name for _, name in shards]


def _labels(images: Path, count: int, classes: int) -> NDArray[np.int32]:
    path = images.with_name(re.sub(r"(image|data)(_\d+)?\.bin$", r"label\2.bin", images.name))
    labels = read_labels(path)
    if len(labels) != count:
        raise DataError(
            f"{path} has {len(labels):,} labels, and {images.name} has {count:,} images.\n"
            f"{_CONVERT_AGAIN}"
        )
    if len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise DataError(
            f"{path} has the label {wrong[0]:,}, which is outside 0 to {classes - 1:,}.\n"
            "Check classes.txt, or convert the data again."
        )
    return labels
