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
    found = _images_files(folder)
    split_names = {match["split"] for match in found}
    test_name = "val" if "val" in split_names and "test" not in split_names else "test"
    train_paths = _shard_paths(folder, "train", found)
    test_paths = _shard_paths(folder, test_name, found)
    images = {path: read_images(path) for path in train_paths + test_paths}
    first = train_paths[0]
    for path, shard in images.items():
        if shard.shape[1:] != images[first].shape[1:]:
            raise DataError(
                f"{path} has images of the shape {shard.shape[1:]}, and {first.name} has "
                f"{images[first].shape[1:]}.\n{_CONVERT_AGAIN}"
            )

    names = read_classes(folder)
    labels = {path: _labels(path, len(images[path]), len(names) or MOST_CLASSES) for path in images}

    def split(paths: list[Path]) -> Split:
        joined = np.concatenate([labels[path] for path in paths])
        if not len(joined):
            raise DataError(f"{paths[0]} has no images.\n{_CONVERT_AGAIN}")
        return Split([images[path] for path in paths], joined)

    train, test = split(train_paths), split(test_paths)
    highest = max(train.labels.max(), test.labels.max())
    return DataSet(train, test, names or list(map(str, range(highest + 1))))


def _images_files(folder: Path) -> list[re.Match[str]]:
    """The parsed names of the folder's images files, which must be of one data set."""
    matches = [_IMAGES_NAME.fullmatch(path.name) for path in folder.iterdir()]
    found = [match for match in matches if match]
    # Other converters' files take precedence over what convert_jpeg may have put beside them.
    found = [match for match in found if match["kind"] == "image"] or found
    sets = sorted({match["set"] or "train" for match in found})
    if len(sets) > 1:
        raise DataError(
            f"{folder} holds several data sets: {', '.join(sets)}.\n"
            "Convert each into a folder of its own."
        )
    return found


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
    """Reads the labels file beside an images file, and checks its length and range."""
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
