"""The files of SuperNeurons' tools: images, labels and means. `docs/data.md` has the layout."""

import math
import os
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HEADER = struct.Struct("<4Q")
LABEL = np.dtype("<i4")
MEAN = np.dtype("<f4")


class DataError(ValueError):
    """A data file is missing, cut short or not what it should be."""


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


def read_images(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """Maps an images file into memory, read-only, with the shape `(N, C, H, W)`."""
    header = images_header(Path(path))
    return np.memmap(path, np.uint8, "r", HEADER.size, tuple(header))


def read_labels(path: str | os.PathLike[str]) -> NDArray[np.int32]:
    """Reads a labels file, with the shape `(N,)`."""
    path = Path(path)
    header = _header(path, "a labels")
    # SuperNeurons' CIFAR-100 tool writes 3 for the channels.
    if header.shape not in ((1, 1, 1), (3, 1, 1)):
        raise DataError(f"{path} is not a labels file: its header gives the shape {tuple(header)}.")
    _check_size(path, header, LABEL.itemsize, "labels")
    return np.fromfile(path, LABEL, offset=HEADER.size)


def read_mean(path: str | os.PathLike[str], shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """Reads the mean of images whose shape is `(C, H, W)`, on the scale of 0 to 255."""
    size, expected = file_size(Path(path)), math.prod(shape) * MEAN.itemsize
    if size != expected:
        raise DataError(
            f"{path} has {size:,} bytes, and the mean of {describe(shape)} images has "
            f"{expected:,}.\nRun compute_image_mean on this data set's training images."
        )
    mean = np.fromfile(path, MEAN).reshape(shape)
    if not ((mean >= 0) & (mean <= 255)).all():
        raise DataError(f"{path} is not a mean: it has values outside 0 to 255.")
    return mean


def images_header(path: Path) -> Header:
    header = _header(path, "an images")
    if header.height == header.width == 1 and (
        file_size(path) == HEADER.size + header.records * LABEL.itemsize
    ):
        raise DataError(f"{path} holds labels. Name the images file beside it.")
    _check_size(path, header, math.prod(header.shape), f"{describe(header.shape)} images")
    return header


def file_size(path: Path) -> int:
    if not path.is_file():
        raise DataError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
    return path.stat().st_size


def describe(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def parse_header(start: bytes) -> Header | None:
    """The header that a file's first bytes give, if they are one."""
    if len(start) < HEADER.size:
        return None
    header = Header(*HEADER.unpack(start))
    return header if max(header) < 2**32 and 0 not in header.shape else None


def _header(path: Path, kind: str) -> Header:
    size = file_size(path)
    with path.open("rb") as file:
        header = parse_header(file.read(HEADER.size))
    if not header:
        raise DataError(
            f"{path} is not {kind} file: its {size:,} bytes don't start with a shape.\n"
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
