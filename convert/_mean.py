"""The mean image. Pixels are summed as integers, so only the last division rounds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._container import HEADER, LONGEST_SIDE, describe, images_header, parse_header
from ._damage import DataError
from ._output import CHUNK_BYTES
from ._readers import MEAN
from ._sheet import check_png_name, to_picture, write_png
from ._staging import write_file
from ._terminal import progress

_MOST_VALUES = 4 * LONGEST_SIDE**2


def compute_image_mean(
    paths: Sequence[Path], out: Path, *, picture: Path | None = None
) -> NDArray[np.float64]:
    """Writes the mean of all the images, and returns it with the shape `(C, H, W)`."""
    headers = [images_header(path) for path in paths]
    shape = headers[0].shape
    for path, header in zip(paths, headers, strict=True):
        if header.shape != shape:
            raise DataError(
                f"{path} has {describe(header.shape)} images, and {paths[0]} has "
                f"{describe(shape)}.\nName shards of one data set."
            )
    records = sum(header.records for header in headers)
    if not records:
        raise DataError(f"{paths[0]} has no images, so there is no mean.")
    if (pixels := math.prod(shape)) > _MOST_VALUES:
        raise DataError(
            f"{paths[0]} has {describe(shape)} images, and the limit is {_MOST_VALUES:,} values "
            "an image.\nConvert the data to a smaller size."
        )
    _refuse_to_replace_data(out)
    if picture:
        check_png_name(picture)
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
    write_file(out, mean.astype(MEAN).tobytes())
    return mean


def _refuse_to_replace_data(out: Path) -> None:
    """When OUT is forgotten after a list of shards, the last shard stands in its place."""
    if not out.is_file():
        return
    with out.open("rb") as file:
        if parse_header(file.read(HEADER.size)):
            raise DataError(
                f"{out} holds images or labels, and the mean would replace it.\n"
                "End the command with the name of the file to write."
            )
