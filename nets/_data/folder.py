"""Finds the data set in a converter's folder, and checks that its files go together."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoehorn.convert import DataError, read_images, read_labels
from shoehorn.convert._format import MOST_CLASSES, read_classes

from .datasets import DataSet, Split

_IMAGES_NAME = re.compile(
    r"(?:(?P<set>[^.].*)_)?(?P<split>train|test|val)_(?P<kind>image|data)(?:_(?P<shard>\d+))?\.bin"
)
_CONVERT_AGAIN = "Convert the data again."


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
