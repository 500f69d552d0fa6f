"""Images, labels and means as arrays."""

import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._errors import DataError
from .._files import file_size
from .container import HEADER, images_header, labels_header, shape_text

MEAN_DTYPE = np.dtype("<f4")


def read_images(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """Maps an images file into memory, read-only, with the shape `(N, C, H, W)`."""
    header = images_header(Path(path))
    return np.memmap(path, np.uint8, "r", HEADER.size, tuple(header))


def read_labels(path: str | os.PathLike[str]) -> NDArray[np.int32]:
    """Reads a labels file, with the shape `(N,)`."""
    labels_header(Path(path))
    return np.fromfile(path, "<i4", offset=HEADER.size)


def read_mean(path: str | os.PathLike[str], shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """Reads the mean of images whose shape is `(C, H, W)`, on the scale of 0 to 255."""
    size, expected = file_size(Path(path)), math.prod(shape) * MEAN_DTYPE.itemsize
    if size != expected:
        raise DataError(
            f"{path} has {size:,} bytes, and the mean of {shape_text(shape)} images has "
            f"{expected:,}.\nRun compute_image_mean on this data set's training images."
        )
    mean = np.fromfile(path, MEAN_DTYPE).reshape(shape)
    if not ((mean >= 0) & (mean <= 255)).all():
        raise DataError(f"{path} is not a mean: it has values outside 0 to 255.")
    return mean
