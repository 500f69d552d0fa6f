"""Finds the data set in a converter's folder, and checks that its files go together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoehorn.convert import DataError, read_images, read_labels

_IMAGES_NAME = re.compile(r"(?P<set>[^.].*)_(?P<split>train|test)_image(?:_(?P<shard>\d+))?\.bin")
_MOST_CLASSES = 100_000
_CONVERT_AGAIN = "Convert the data again."


@dataclass(frozen=True, eq=False)
class Split:
    shards: Sequence[NDArray[np.uint8]]
    labels: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
        """These images, as `(N, C, H, W)`, and their labels."""
        starts = np.cumsum([0, *map(len, self.shards)])
        shard_of = np.searchsorted(starts, indices, "right") - 1
        images = np.empty((len(indices), *self.shards[0].shape[1:]), np.uint8)
        for shard in np.unique(shard_of):
            rows = shard_of == shard
            images[rows] = self.shards[shard][indices[rows] - starts[shard]]
        return images, self.labels[indices]


@dataclass(frozen=True, eq=False)
class DataSet:
    train: Split
    test: Split
    classes: Sequence[str]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.train.shards[0].shape[1:]
        return channels, height, width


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
    if len(sets := sorted({match["set"] for match in found})) > 1:
        raise DataError(
            f"{folder} holds several data sets: {', '.join(sets)}.\n"
            "Convert each into a folder of its own."
        )
    paths = {name: _shard_paths(folder, name, found) for name in ("train", "test")}
    images = {path: read_images(path) for path in paths["train"] + paths["test"]}
    first = paths["train"][0]
    for path, shard in images.items():
        if shard.shape[1:] != images[first].shape[1:]:
            raise DataError(
                f"{path} has images of the shape {shard.shape[1:]}, and {first.name} has "
                f"{images[first].shape[1:]}.\n{_CONVERT_AGAIN}"
            )

    names = _class_names(folder / "classes.txt")
    labels = {
        path: _labels(path, len(images[path]), len(names) or _MOST_CLASSES) for path in images
    }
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
            "Name the folder that convert_cifar10 or convert_mnist wrote."
        )
    for expected, (number, name) in enumerate(shards):
        if number != expected:
            raise DataError(
                f"{folder} has {name} where {split} shard {expected} should be.\n{_CONVERT_AGAIN}"
            )
    return [folder / name for _, name in shards]


def _labels(images: Path, count: int, classes: int) -> NDArray[np.int32]:
    path = images.with_name("_label".join(images.name.rsplit("_image", 1)))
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


def _class_names(path: Path) -> list[str]:
    text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    return [name.strip() for name in text.strip().splitlines()]
