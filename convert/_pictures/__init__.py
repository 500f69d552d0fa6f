"""Picture files, through Pillow: decoding within limits, damage, and writing PNGs."""

from .damage import DamagedPictureError, check_damage_is_rare, note_left_out
from .decoding import (
    PICTURE_SUFFIX,
    Outline,
    check_picture,
    has_picture_suffix,
    is_picture,
    outline_in_header,
    read_picture,
)
from .png import check_png, to_picture, write_png

__all__ = [
    "PICTURE_SUFFIX",
    "DamagedPictureError",
    "Outline",
    "check_damage_is_rare",
    "check_picture",
    "check_png",
    "has_picture_suffix",
    "is_picture",
    "note_left_out",
    "outline_in_header",
    "read_picture",
    "to_picture",
    "write_png",
]
