"""The mean image. Pixels are summed as integers, so only the last division rounds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._errors import DataError
from ._files import CHUNK_BYTES, write_file
from ._format import HEADER, LONGEST_SIDE, MEAN_DTYPE, images_header, parse_header, shape_text
from ._pictures import check_png, to_picture, write_png
from ._terminal import progress

_MOST_VALUES = 4 * LONGEST_SIDE**2
# The smallest mean above 0: a single pixel value of 1 among 2**32 images, the most in a file.
_LEAST_MEAN = 2.0**-32


def compute_image_mean(
    paths: Sequence[Path], out: Path, *, picture: Path | None = None
) -> NDArray[np.float64]:
    """Writes the mean of all the images, and returns it with the shape `(C, H, W)`."""
    headers = [images_header(path) for path in paths]
    shape = headers[0].shape
    for path, header in zip(paths, headers, strict=True):
        if header.shape != shape:
            raise DataError(
                f"{path} has {shape_text(header.shape)} images, and {paths[0]} has "
                f"{shape_text(shape)}.\nName shards of one data set."
            )
    records = sum(header.records for header in headers)
    if not records:
        raise DataError(f"{paths[0]} has no images, so there is no mean.")
    if (pixels := math.prod(shape)) > _MOST_VALUES:
        raise DataError(
            f"{paths[0]} has {shape_text(shape)} images, and the limit is {_MOST_VALUES:,} values "
            "an image.\nConvert the data to a smaller size."
        )
    _refuse_to_replace_data(out)
    if picture:
        # An earlier mean's picture has that mean's size, in grey or in colour.
        values = out.stat().st_size // MEAN_DTYPE.itemsize if out.is_file() else 0
        check_png(picture, lambda w, h: (h, w) == shape[1:] or values in (h * w, 3 * h * w))
        if picture.resolve() == out.resolve():
            raise DataError(f"{out} is named for both the mean and its picture.\nGive two names.")

    total = np.zeros(pixels, np.uint64)
    with progress(records) as advance:
        for path in paths:
            with path.open("rb") as file:
                file.seek(HEADER.size)
                while chunk := file.read(max(1, CHUNK_BYTES // pixels) * pixels):
                    images = np.frombuffer(chunk, np.uint8).reshape(-1, pixels)
                    # A chunk has fewer than 2**24 images, so its sums fit 32 bits.
                    total += images.sum(0, np.uint32)
                    advance(len(images))
    mean = (total / records).reshape(shape)
    if picture:
        write_png(picture, to_picture(mean.round().astype(np.uint8)))
    write_file(out, mean.astype(MEAN_DTYPE).tobytes())
    return mean


def _refuse_to_replace_data(out: Path) -> None:
    """Raises unless OUT is new or an earlier mean. If it is forgotten, a data file is OUT."""
    if not out.is_file():
        return
    with out.open("rb") as file:
        start = file.read(CHUNK_BYTES)
    if parse_header(start) or not _could_be_mean(start):
        what = "holds images or labels" if parse_header(start) else "is not an earlier mean"
        raise DataError(
            f"{out} {what}, and the mean would replace it.\n"
            "End the command with another name for the file to write."
        )


def _could_be_mean(content: bytes) -> bool:
    """Whether the bytes are floats from 0 to 255. A mean has no header to tell it by."""
    if len(content) % MEAN_DTYPE.itemsize:
        return False
    values = np.frombuffer(content, MEAN_DTYPE)
    return bool(((values == 0) | ((values >= _LEAST_MEAN) & (values <= 255))).all())
