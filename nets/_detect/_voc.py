"""The images of a Pascal VOC folder's split, with their objects."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from shoehorn.convert import DataError

from ._annotation import Annotation, read_annotation
from ._folder import Folder
from ._headers import Header, read_headers

_MOST_WARNINGS = 10


@dataclass(frozen=True, eq=False)
class Example:
    """Sizes and boxes are those of the upright image."""

    image: Path
    width: int
    height: int
    names: tuple[str, ...] = ()
    boxes: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 4)))
    difficult: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))


def warn(text: str) -> None:
    click.echo(f"Warning: {text}", err=True)


def read_split(folder: Folder, split: str) -> list[Example]:
    if not (paths := folder.annotations(split)):
        raise DataError(f"The split {split} of {folder.root} has no images.\nName another.")
    annotations = list(map(read_annotation, paths))
    images = [
        folder.image_of(p, own.image_names) for p, own in zip(paths, annotations, strict=True)
    ]
    examples, skipped = [], []
    for path, own, image, header in zip(
        paths, annotations, images, read_headers(images), strict=True
    ):
        boxes, has_area = _boxes(own, header)
        kept = [own.objects[place] for place in np.flatnonzero(has_area)]
        names, difficult = tuple(o.name for o in kept), np.array([o.difficult for o in kept], bool)
        examples.append(
            Example(image, header.width, header.height, names, boxes[has_area], difficult)
        )
        skipped += [f"object {place + 1} in {path}" for place in np.flatnonzero(~has_area)]
    for where in skipped[:_MOST_WARNINGS]:
        warn(f"Skipped {where}: its box has no area on the image.")
    if len(skipped) > _MOST_WARNINGS:
        warn(f"Skipped {len(skipped) - _MOST_WARNINGS:,} more boxes without area.")
    return examples


def fingerprint(examples: Sequence[Example]) -> int:
    """Of the images' sizes and their objects, in order, wherever the folder lies."""
    value = 0
    for own in examples:
        facts = own.width, own.height, own.names, own.boxes.tolist(), own.difficult.tolist()
        value = zlib.crc32(json.dumps(facts).encode(), value)
    return value


def _boxes(annotation: Annotation, header: Header) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """On the upright image, and which of them have an area."""
    size = np.array([header.width, header.height])
    # Some tools ignore EXIF, which shows in the size that they write.
    is_as_stored = header.orientation > 4 and tuple(size) != annotation.size == tuple(size[::-1])
    corners = np.array([own.corners for own in annotation.objects]).reshape(-1, 2, 2)
    corners = np.sort(corners, 1).clip(0, size[::-1] if is_as_stored else size)
    has_area = np.asarray((corners[:, 0] < corners[:, 1]).all(1))
    # VOC counts pixels from 1, and a box includes its last.
    corners[:, 0] = np.maximum(corners[:, 0] - 1, 0)
    if is_as_stored:
        corners, mirrored = (
            corners[:, :, ::-1],
            [header.orientation in own for own in ((6, 7), (7, 8))],
        )
        corners = np.sort(np.where(mirrored, size - corners, corners), 1)
    return corners.reshape(-1, 4), has_area
