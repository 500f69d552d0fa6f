"""How large a picture is as a viewer shows it, which for a JPEG takes no decoding."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from shoehorn.convert import DataError, read_picture

# Those of `read_picture`.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP"
_MOST_PIXELS, _LONGEST_SIDE = 120_000_000, 65_535


class Header(NamedTuple):
    width: int
    height: int
    orientation: int
    """EXIF's. From 5 to 8, the stored rows are shown as columns."""


def read_headers(paths: Sequence[Path]) -> list[Header]:
    with warnings.catch_warnings(), ThreadPoolExecutor() as threads:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        return list(threads.map(_header, paths))


def _header(path: Path) -> Header:
    with suppress(Exception), path.open("rb") as file:
        picture = Image.open(file, formats=_FORMATS)
        if picture.width * picture.height <= _MOST_PIXELS and max(picture.size) <= _LONGEST_SIDE:
            return _upright(picture)
    # It has a message for each thing that can be wrong.
    read_picture(path, (3, 1, 1))
    raise DataError(f"{path} changed while it was read.\nTry again.")


def _upright(picture: Image.Image) -> Header:
    # A PNG may have its EXIF after the pixels, and Pillow turns a TIFF as it loads it.
    if picture.format in ("PNG", "TIFF"):
        picture.load()
    orientation = 1
    with suppress(Exception):
        orientation = range(9).index(picture.getexif().get(ExifTags.Base.Orientation, 1))
    width, height = picture.size
    return (
        Header(height, width, orientation)
        if orientation > 4
        else Header(width, height, orientation)
    )
