"""Draws a contact sheet: a row of sample images for each class, with the splits side by side."""

import unicodedata
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .._errors import DataError
from .._pictures import check_png, to_picture, write_png
from .contents import Contents, Split

_TILE, _GAP, _HEADING, _FOOT, _MARGIN, _BARE_MARGIN = 64, 2, 24, 8, 150, 16
_COLUMNS, _MOST_ROWS, _MOST_SPLITS, _UNLABELLED_ROWS = 8, 100, 4, 8
_STEP = _TILE + _GAP
_BLOCK = _COLUMNS * _STEP + 16


def write_sheet(contents: Contents, path: Path) -> bool:
    """Writes the sheet as a PNG. Returns False if there was no image to draw."""
    check_png(path, _is_sheet)
    splits = [split for split in contents.splits if split.paths and split.records][:_MOST_SPLITS]
    if not splits:
        return False
    labelled = splits[0].labels is not None
    unlabelled_rows = min(_UNLABELLED_ROWS, -(-splits[0].records // _COLUMNS))
    rows = contents.labels_in_use()[:_MOST_ROWS] if labelled else list(range(unlabelled_rows))
    margin = _MARGIN if labelled else _BARE_MARGIN
    size = margin + len(splits) * _BLOCK, _HEADING + len(rows) * _STEP + _FOOT
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for block, split in enumerate(splits):
        left = margin + block * _BLOCK
        draw.text((left, 4), _ascii(split.name, 60), "black", font)
        for row, label in enumerate(rows):
            top = _HEADING + row * _STEP
            if labelled and not block:
                title = _ascii(contents.title(label).replace(" ", "  ", 1), 20)
                draw.text((6, top + 24), title, "black", font)
            for column, index in enumerate(_examples(split, label)):
                sheet.paste(_tile(split.image(index)), (left + column * _STEP, top))
    try:
        write_png(path, sheet)
    except OSError as error:
        raise DataError(
            f"{path} can't be written: {error.strerror}.\nName another place with --out."
        ) from None
    return True


def _is_sheet(width: int, height: int) -> bool:
    """Whether a picture of this size can be an earlier contact sheet."""
    return width % _BLOCK in (_MARGIN, _BARE_MARGIN) and height % _STEP == _HEADING + _FOOT


def _examples(split: Split, row: int) -> list[int]:
    if split.labels is None:
        return list(range(row * _COLUMNS, min((row + 1) * _COLUMNS, split.records)))
    return np.flatnonzero(split.labels == row)[:_COLUMNS].tolist()


def _tile(image: NDArray[np.uint8]) -> Image.Image:
    """Small images grow by a whole factor, so that their pixels stay sharp."""
    picture = to_picture(image)
    if factor := _TILE // max(picture.size):
        size = picture.width * factor, picture.height * factor
        return picture.resize(size, Image.Resampling.NEAREST)
    picture.thumbnail((_TILE, _TILE))
    return picture


def _ascii(text: str, length: int) -> str:
    """The text in ASCII, which is about all that Pillow's own font has."""
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()[:length]
