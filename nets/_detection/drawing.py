"""Draws what a detector finds on copies of pictures."""

import colorsys
import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from shoehorn.convert import read_picture

from .._training import Checkpoint, MemoryOptions
from .data import Example, ImageLoader, read_outlines
from .inference import DetectionPredictor, detector_of
from .metrics import Found

# Hues this far apart never come close to repeating.
_GOLDEN_TURN = 0.381966
_LONGEST_DRAWN_SIDE = 4096
_LONGEST_STEM_BYTES = 200


def draw_detections(
    checkpoint: Checkpoint,
    paths: Sequence[Path],
    out: Path,
    threshold: float,
    memory: MemoryOptions,
) -> list[dict[str, Any]]:
    """For each picture: where its copy went, and what was drawn on it."""
    settings, results = checkpoint.settings, []
    examples = []
    for path, (outline, damage) in zip(paths, read_outlines(paths), strict=True):
        if damage:
            raise damage
        examples.append(Example(path, outline.width, outline.height))
    finder = DetectionPredictor(detector_of(settings), ImageLoader(examples, settings), memory)
    out.mkdir(parents=True, exist_ok=True)
    for example, target, found in zip(
        examples, _targets(paths, out), finder.find(checkpoint), strict=True
    ):
        sure = [own for own in found if own.score >= threshold]
        draw(example, sure, settings.classes).save(target, quality=92, subsampling=0)
        objects = [own._asdict() for own in sure]
        results.append({"image": str(example.image), "drawn": str(target), "objects": objects})
    return results


def draw(example: Example, found: Sequence[Found], classes: Sequence[str]) -> Image.Image:
    scale = min(1, _LONGEST_DRAWN_SIDE / max(example.width, example.height))
    height, width = (max(1, round(scale * side)) for side in (example.height, example.width))
    picture = Image.fromarray(read_picture(example.image, (3, height, width)).transpose(1, 2, 0))
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(max(11, 7 * unit))
    for own in found:
        pen.rectangle([scale * edge for edge in own.box], None, _colour(own.name, classes), unit)
    # No box crosses a caption, and the surest caption lies on top.
    for own in reversed(found):
        caption = f"{own.name} {own.score:.2f}"
        *_, wide, high = (edge + 2 * unit for edge in pen.textbbox((0, 0), caption, font))
        left = max(0, min(scale * own.box[0], width - wide))
        top = max(0, scale * own.box[1] - high)
        pen.rectangle((left, top, left + wide, top + high), _colour(own.name, classes))
        pen.text((left + unit, top), caption, "black", font)
    return picture


def _colour(name: str, classes: Sequence[str]) -> tuple[int, ...]:
    hue = (0.15 + _GOLDEN_TURN * classes.index(name)) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))


def _targets(paths: Sequence[Path], out: Path) -> Iterator[Path]:
    """Each differs from the others, and from every input under any of its names."""
    inputs, taken = {_identity(path) for path in paths}, set()
    for path in paths:
        stem = path.stem
        while len(os.fsencode(stem)) > _LONGEST_STEM_BYTES:
            stem = stem[:-1]
        for number in count(1):
            target = out / (f"{stem}.boxes.jpg" if number == 1 else f"{stem}.boxes-{number}.jpg")
            is_input = target.exists() and _identity(target) in inputs
            if not is_input and target.name.casefold() not in taken:
                break
        taken.add(target.name.casefold())
        yield target


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
