"""Writes PNGs, without replacing a file that isn't the command's own earlier output."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._errors import DataError
from .._files import write_file
from .decoding import outline_in_header


def check_png(path: Path, is_earlier: Callable[[int, int], bool]) -> None:
    """Keeps a slip on the command line from putting a picture in place of data or a photograph.

    `is_earlier` tells by its width and height whether a PNG is the command's earlier output.
    """
    if path.suffix.lower() != ".png":
        raise DataError(f"{path} would be written as a PNG.\nGive a name that ends in .png.")
    if not path.is_file() or not path.stat().st_size:
        return
    outline = outline_in_header(path)
    if not outline or not is_earlier(outline.width, outline.height):
        raise DataError(
            f"{path} is not this command's earlier picture, and would be replaced.\n"
            "Move it away, or give the picture another name."
        )


def to_picture(image: NDArray[np.uint8]) -> Image.Image:
    """A `(C, H, W)` array as a picture. If it is neither grey nor RGB, of its first channel."""
    return Image.fromarray(image.transpose(1, 2, 0) if len(image) == 3 else image[0])


def write_png(path: Path, picture: Image.Image) -> None:
    content = io.BytesIO()
    picture.save(content, "PNG")
    write_file(path, content.getvalue())
