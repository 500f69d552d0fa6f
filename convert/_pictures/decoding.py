"""Decodes a picture file as a viewer would show it: upright, opaque, and with 8 bits."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from .._errors import DataError
from .._files import read_start
from .._format import check_shape
from .damage import DamagedPictureError

MOST_PIXELS = 120_000_000
LONGEST_SOURCE_SIDE = 65_535

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# These aren't read. They are here so that such photographs are refused, not passed over.
_UNREAD_SUFFIXES = re.compile(r"\.(avif|hei[cf]|jxl)$", re.I)
PICTURE_SUFFIX = re.compile(
    rf"\.(jpe?g|jpe|jfif|png|bmp|gif|p[bgpn]m|tiff?|webp)$|{_UNREAD_SUFFIXES.pattern}", re.I
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIMITS = (
    f"The limits are {MOST_PIXELS:,} pixels and {LONGEST_SOURCE_SIDE:,} a side: scale it down, or "
    "leave it out."
)


class Outline(NamedTuple):
    """A picture's size as a viewer shows it."""

    width: int
    height: int
    orientation: int
    """EXIF's orientation. From 5 to 8, the stored rows are shown as columns."""


class _IgnorePillowWarnings:
    """Like `warnings.catch_warnings`, but safe in several threads at once.

    Pillow warns of odd metadata, and of sizes that this module has limits for. The filters are the
    whole process's, so the last thread to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._filters = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._filters.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._filters.close()


_IGNORE_WARNINGS = _IgnorePillowWarnings()


def read_picture(path: str | os.PathLike[str], shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Decodes a picture as the converters do, stretched to `(C, H, W)`. `C` is 3, or 1 for grey."""
    path = Path(path)
    channels, height, width = shape
    if channels not in (1, 3):
        raise DataError(f"{path} can be read with 1 channel or 3, and not with {channels}.")
    check_shape(shape, f"{path} can't be resized")
    picture = _decode(path, "RGB" if channels == 3 else "L")
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1).copy()


def check_picture(path: Path) -> Outline:
    """Raises what `read_picture` would, at a fraction of a JPEG's cost, and returns the size."""
    with _opened(path) as picture:
        size = picture.size
        # All of a JPEG's stream is still read, at an eighth of the size.
        drafted = picture.draft(None, (1, 1))
        picture.load()
        _opaque(_eight_bits(picture, path)).convert("RGB")
        # A PNG may have its EXIF after the pixels, and Pillow turns a TIFF as it loads it.
        return _outline(size if drafted else picture.size, _orientation(picture))


def outline_in_header(path: Path) -> Outline | None:
    """The size and orientation in a picture's header, or None if that is damaged too."""
    with suppress(DataError), _opened(path) as picture:
        return _outline(picture.size, _orientation(picture))
    return None


def has_picture_suffix(name: str) -> bool:
    return bool(PICTURE_SUFFIX.search(name))


def is_picture(path: Path) -> bool:
    """Judges by the suffix, so that a damaged picture is noticed, and otherwise by the content."""
    if has_picture_suffix(path.name):
        return True
    if not path.is_file():
        return False
    with _IGNORE_WARNINGS, path.open("rb") as file:
        try:
            Image.open(file, formats=_FORMATS)
        except Exception as error:
            return isinstance(error, Image.DecompressionBombError)
    return True


def _decode(path: Path, mode: str) -> Image.Image:
    with _opened(path) as picture:
        picture.load()
        turn = _UPRIGHT.get(_orientation(picture))
        upright = picture if turn is None else picture.transpose(turn)
        opaque = _opaque(_eight_bits(upright, path))
        return opaque if opaque.mode == mode else opaque.convert(mode)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens a picture that is within the limits. Errors in the block become `DataError`s."""
    try:
        read_start(path)
    except DataError as error:
        raise DamagedPictureError(str(error)) from None
    with _IGNORE_WARNINGS, path.open("rb") as file:
        try:
            picture = Image.open(file, formats=_FORMATS)
            width, height = picture.size
            if width * height > MOST_PIXELS or max(width, height) > LONGEST_SOURCE_SIDE:
                raise DataError(f"{path} is {width:,} pixels wide and {height:,} high.\n{_LIMITS}")
            yield picture
        except (DataError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise DataError(f"{path} has too many pixels.\n{_LIMITS}") from None
        except UnidentifiedImageError:
            kind = DataError if _UNREAD_SUFFIXES.search(path.name) else DamagedPictureError
            raise kind(
                f"{path} is damaged, or is none of {', '.join(_FORMATS)}.\n"
                "Save it as one of those, or leave it out."
            ) from None
        # Damage surfaces as whatever the format's parser trips over.
        except Exception as error:
            raise DamagedPictureError(
                f"{path} can't be decoded: {error}.\n"
                "It was probably cut short or damaged: fetch it again, or leave it out."
            ) from None


def _orientation(picture: Image.Image) -> int:
    # Cameras and editors write broken EXIF beside good pixels, and viewers ignore it.
    with suppress(Exception):
        return range(9).index(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _outline(stored: tuple[int, int], orientation: int) -> Outline:
    width, height = reversed(stored) if orientation > 4 else stored
    return Outline(width, height, orientation)


def _eight_bits(picture: Image.Image, path: Path) -> Image.Image:
    """Reduces 16-bit greys to their high byte, as Pillow does for colours. It would clip greys."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.asarray(picture)
    if picture.mode == "F" or values.min() < 0 or values.max() >= 2**16:
        raise DataError(
            f"{path} has floating-point, signed or 32-bit pixels, whose scale is unknown.\n"
            "Save it with 8 or 16 bits."
        )
    return Image.fromarray((values >> 8).astype(np.uint8))


def _opaque(picture: Image.Image) -> Image.Image:
    """What lies under a transparent pixel is arbitrary, so the picture is laid on white."""
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
