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
    """An image with its objects. Sizes and boxes are those after EXIF's rotation."""

    image: Path
    width: int
    height: int
    names: tuple[str, ...] = ()
    boxes: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 4)))
    difficult: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    thin: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    """Which boxes start and end in one column or row of pixels."""
    damaged: bool = False

    def scored_names(self) -> list[str]:
        """The names of the objects that a test counts, which are those not item difficult."""
        return [name for name, hard in zip(self.names, self.difficult, strict=True) if not hard]


def warn(text: str) -> None:
    click.echo(f"Warning: {text}", err=True)


def read_split(folder: VocFolder, split: str) -> list[Example]:
    """A split's examples, without the damaged images."""
    return undamaged(read_listed(folder, split))


def undamaged(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if not example.damaged]


def read_listed(folder: VocFolder, split: str) -> list[Example]:
    """All of a split's examples, with the damaged images item.

    Those keep their places, so that damage changes neither the fingerprint nor what is held out.
    """
    if not (paths := folder.annotations(split)):
        raise DataError(f"The split {split} of {folder.root} has no images.\nName another.")
    annotations = list(map(read_annotation, paths))
    images = []
    for path, annotation in zip(paths, annotations, strict=True):
        images.append(folder.image_of(path, annotation.image_names))
    outlines = read_outlines(images)
    damage = {image: error for image, (_, error) in zip(images, outlines, strict=True) if error}
    check_damage_is_rare(damage.values(), len(set(images)))
    note_left_out(damage.values())
    examples, skipped = [], []
    for path, annotation, image, (outline, _) in zip(
        paths, annotations, images, outlines, strict=True
    ):
        boxes, has_area, thin = _boxes(annotation, outline)
        kept = [annotation.objects[place] for place in np.flatnonzero(has_area)]
        examples.append(
            Example(
                image,
                outline.width,
                outline.height,
                names=tuple(item.name for item in kept),
                boxes=boxes[has_area],
                difficult=np.array([item.difficult for item in kept], bool),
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
    """A checksum of the images' sizes and objects, in order. It doesn't depend on their paths.

    It leaves out thin boxes, because checkpoints of format 1 do.
    """
    value = 0
    for example in examples:
        wide = np.flatnonzero(~example.thin)
        names = [example.names[place] for place in wide]
        boxes, difficult = example.boxes[wide].tolist(), example.difficult[wide].tolist()
        facts = example.width, example.height, names, boxes, difficult
        value = zlib.crc32(json.dumps(facts).encode(), value)
    return value


def _boxes(
    annotation: Annotation, outline: Outline
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """The boxes on the upright image, which of them have an area on it, and which are thin."""
    size = np.array([outline.width, outline.height])
    # Some tools ignore EXIF, which shows in the size that they write.
    is_as_stored = outline.orientation > 4 and tuple(size) != annotation.size == tuple(size[::-1])
    corners = np.array([item.corners for item in annotation.objects]).reshape(-1, 2, 2)
    corners, extent = np.sort(corners, 1), size[::-1] if is_as_stored else size
    thin = (np.diff(corners.clip(0, extent), axis=1) == 0).any((1, 2))
    # VOC counts pixels from 1, and a box includes its last.
    corners[:, 0] -= 1
    corners = corners.clip(0, extent)
    has_area = np.asarray((corners[:, 0] < corners[:, 1]).all(1))
    if is_as_stored:
        # Orientations 5 to 8 swap the axes, and then mirror neither, x, both or y.
        corners = corners[:, :, ::-1]
        mirrored = [outline.orientation in (6, 7), outline.orientation in (7, 8)]
        corners = np.sort(np.where(mirrored, size - corners, corners), 1)
    return corners.reshape(-1, 4), has_area, np.asarray(thin)
