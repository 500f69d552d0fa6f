"""The headers and names of images and labels files, in the format of SuperNeurons' tools.

`docs/reference/data.md` describes it.
"""

import math
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from .._errors import DataError
from .._files import file_size, read_start, refuse_half_replaced

HEADER = struct.Struct("<4Q")
LABEL_BYTES = 4
LONGEST_SIDE = 4096
SHARD_NAME = re.compile(
    r"(?P<split>.+)_(?P<word>image|data|label)(?P<end>(_(?P<shard>\d+))?\.bin)", re.S
)

Shape = tuple[int, int, int]
"""Channels, height and width."""


class Header(NamedTuple):
    records: int
    channels: int = 1
    height: int = 1
    width: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def pack(self) -> bytes:
        return HEADER.pack(*self)


def images_header(path: Path) -> Header:
    header = _header(path, "an images")
    if header.height == header.width == 1 and (
        file_size(path) == HEADER.size + header.records * LABEL_BYTES
    ):
        raise DataError(f"{path} holds labels. Name the images file beside it.")
    _check_size(path, header, math.prod(header.shape), f"{shape_text(header.shape)} images")
    return header


def labels_header(path: Path) -> Header:
    header = _header(path, "a labels")
    # SuperNeurons' CIFAR-100 tool writes 3 for the channels.
    if header.shape not in ((1, 1, 1), (3, 1, 1)):
        raise DataError(f"{path} is not a labels file: its header gives the shape {tuple(header)}.")
    _check_size(path, header, LABEL_BYTES, "labels")
    return header


def is_labels_name(path: Path) -> bool:
    match = SHARD_NAME.fullmatch(path.name)
    return match is not None and match["word"] == "label"


def paired_files(path: Path) -> list[Path]:
    """The labels file beside an images file, or the images files beside a labels file."""
    if not (match := SHARD_NAME.fullmatch(path.name)):
        return []
    words = ("image", "data") if match["word"] == "label" else ("label",)
    paths = (path.with_name(f"{match['split']}_{word}{match['end']}") for word in words)
    return list(filter(Path.exists, paths))


def check_shape(shape: tuple[int, int, int], problem: str) -> None:
    if not all(0 < side <= LONGEST_SIDE for side in shape[1:]):
        raise DataError(
            f"{problem}: {shape_text(shape[1:])} is past the limits.\n"
            f"A side has 1 to {LONGEST_SIDE:,} pixels."
        )


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def parse_header(start: bytes) -> Header | None:
    """The header that a file's first bytes give, if they are one."""
    if len(start) < HEADER.size:
        return None
    header = Header(*HEADER.unpack_from(start))
    return header if max(header) < 2**32 and 0 not in header.shape else None


def _header(path: Path, kind: str) -> Header:
    refuse_half_replaced(Path(os.path.realpath(path)).parent)
    header = parse_header(read_start(path))
    if not header:
        raise DataError(
            f"{path} is not {kind} file: its {file_size(path):,} bytes don't start with a shape.\n"
            "Name a file that one of the converters wrote."
        )
    return header


def _check_size(path: Path, header: Header, record_bytes: int, what: str) -> None:
    size, expected = file_size(path), HEADER.size + header.records * record_bytes
    if size != expected:
        raise DataError(
            f"{path} has {size:,} bytes, and its header promises {header.records:,} {what} in "
            f"{expected:,}.\nIt {'was cut short' if size < expected else 'is damaged'}: "
            "convert the data again."
        )
