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
from shoehorn.convert._pictures import Outline, check_damage_is_rare, note_left_out

from .annotation import Annotation, read_annotation
from .folder import VocFolder
from .outlines import read_outlines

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
    thin: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    """Which boxes start and end in one column or row of pixels."""
    damaged: bool = False


def warn(text: str) -> None:
    click.echo(f"Warning: {text}", err=True)


def read_split(folder: VocFolder, split: str) -> list[Example]:
    return undamaged(read_listed(folder, split))


def undamaged(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if not example.damaged]


def read_listed(folder: VocFolder, split: str) -> list[Example]:
    """Damaged images keep their places, so that a run's fingerprint and held-out images hold."""
    if not (paths := folder.annotations(split)):
        raise DataError(f"The split {split} of {folder.root} has no images.\nName another.")
    annotations = list(map(read_annotation, paths))
    images = [
        folder.image_of(p, own.image_names) for p, own in zip(paths, annotations, strict=True)
    ]
    outlines = read_outlines(images)
    damage = {image: error for image, (_, error) in zip(images, outlines, strict=True) if error}
    check_damage_is_rare(damage.values(), len(set(images)))
    note_left_out(damage.values())
    examples, skipped = [], []
    for path, own, image, (outline, _) in zip(paths, annotations, images, outlines, strict=True):
        boxes, has_area, thin = _boxes(own, outline)
        kept = [own.objects[place] for place in np.flatnonzero(has_area)]
        examples.append(
            Example(
                image,
                outline.width,
                outline.height,
                names=tuple(marked.name for marked in kept),
                boxes=boxes[has_area],
                difficult=np.array([marked.difficult for marked in kept], bool),
                thin=thin[has_area],
                damaged=image in damage,
            )
        )
        if image not in damage:
            skipped += [f"object {place + 1} in {path}" for place in np.flatnonzero(~has_area)]
    for where in skipped[:_MOST_WARNINGS]:
        warn(f"Skipped {where}: its box has no area on the image.")
    if len(skipped) > _MOST_WARNINGS:
        warn(f"Skipped {len(skipped) - _MOST_WARNINGS:,} more boxes without area.")
    return examples


def fingerprint(examples: Sequence[Example]) -> int:
    """Of the images' sizes and their objects, in order, wherever the folder lies.

    In version 1 of the checkpoint, it doesn't cover thin boxes.
    """
    value = 0
    for own in examples:
        wide = np.flatnonzero(~own.thin)
        names = [own.names[place] for place in wide]
        facts = own.width, own.height, names, own.boxes[wide].tolist(), own.difficult[wide].tolist()
        value = zlib.crc32(json.dumps(facts).encode(), value)
    return value


def _boxes(
    annotation: Annotation, outline: Outline
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """On the upright image, with which of them have an area there, and which are thin."""
    size = np.array([outline.width, outline.height])
    # Some tools ignore EXIF, which shows in the size that they write.
    is_as_stored = outline.orientation > 4 and tuple(size) != annotation.size == tuple(size[::-1])
    corners = np.array([own.corners for own in annotation.objects]).reshape(-1, 2, 2)
    corners, extent = np.sort(corners, 1), size[::-1] if is_as_stored else size
    thin = (np.diff(corners.clip(0, extent), axis=1) == 0).any((1, 2))
    # VOC counts pixels from 1, and a box includes its last.
    corners[:, 0] -= 1
    corners = corners.clip(0, extent)
    has_area = np.asarray((corners[:, 0] < corners[:, 1]).all(1))
    if is_as_stored:
        corners, mirrored = (
            corners[:, :, ::-1],
            [outline.orientation in own for own in ((6, 7), (7, 8))],
        )
        corners = np.sort(np.where(mirrored, size - corners, corners), 1)
    return corners.reshape(-1, 4), has_area, np.asarray(thin)
