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
from .metrics import Prediction

# The golden angle, as a share of a turn. Its multiples spread the classes' hues evenly.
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
    """Draws on a copy of each picture, and returns each copy's path and the objects drawn."""
    settings, results = checkpoint.settings, []
    examples = []
    for path, (outline, damage) in zip(paths, read_outlines(paths), strict=True):
        if damage:
            raise damage
        examples.append(Example(path, outline.width, outline.height))
    predictor = DetectionPredictor(detector_of(settings), ImageLoader(examples, settings), memory)
    out.mkdir(parents=True, exist_ok=True)
    for example, target, found in zip(
        examples, _output_paths(paths, out), predictor.find(checkpoint), strict=True
    ):
        confident = [detection for detection in found if detection.score >= threshold]
        draw(example, confident, settings.classes).save(target, quality=92, subsampling=0)
        objects = [detection._asdict() for detection in confident]
        results.append({"image": str(example.image), "drawn": str(target), "objects": objects})
    return results


def draw(example: Example, found: Sequence[Prediction], classes: Sequence[str]) -> Image.Image:
    scale = min(1, _LONGEST_DRAWN_SIDE / max(example.width, example.height))
    height, width = (max(1, round(scale * side)) for side in (example.height, example.width))
    picture = Image.fromarray(read_picture(example.image, (3, height, width)).transpose(1, 2, 0))
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(max(11, 7 * unit))
    for detection in found:
        pen.rectangle(
            [scale * edge for edge in detection.box], None, _colour(detection.name, classes), unit
        )
    # Captions come after all boxes, so that none crosses them, and the best is drawn last.
    for detection in reversed(found):
        caption = f"{detection.name} {detection.score:.2f}"
        *_, caption_width, caption_height = (
            edge + 2 * unit for edge in pen.textbbox((0, 0), caption, font)
        )
        left = max(0, min(scale * detection.box[0], width - caption_width))
        top = max(0, scale * detection.box[1] - caption_height)
        pen.rectangle(
            (left, top, left + caption_width, top + caption_height),
            _colour(detection.name, classes),
        )
        pen.text((left + unit, top), caption, "black", font)
    return picture


def _colour(name: str, classes: Sequence[str]) -> tuple[int, ...]:
    hue = (0.15 + _GOLDEN_TURN * classes.index(name)) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))


def _output_paths(paths: Sequence[Path], out: Path) -> Iterator[Path]:
    """A path in `out` for each picture's copy. None repeats, and none is one of the inputs."""
    inputs, taken = {_file_id(path) for path in paths}, set()
    for path in paths:
        stem = path.stem
        while len(os.fsencode(stem)) > _LONGEST_STEM_BYTES:
            stem = stem[:-1]
        for number in count(1):
            target = out / (f"{stem}.boxes.jpg" if number == 1 else f"{stem}.boxes-{number}.jpg")
            is_input = target.exists() and _file_id(target) in inputs
            if not is_input and target.name.casefold() not in taken:
                break
        taken.add(target.name.casefold())
        yield target


def _file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
