"""The mean image. Pixels are summed as integers, so only the last division rounds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._container import HEADER, DataError, describe, images_header, parse_header
from ._output import CHUNK_BYTES, progress, staged
from ._readers import MEAN


def compute_image_mean(paths: Sequence[Path], out: Path) -> NDArray[np.float64]:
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
    _refuse_to_replace_data(out)

    pixels = math.prod(shape)
    total = np.zeros(pixels, np.uint64)
    with progress(records) as bar:
        for path in paths:
            with path.open("rb") as file:
                file.seek(HEADER.size)
                while chunk := file.read(max(1, CHUNK_BYTES // pixels) * pixels):
                    images = np.frombuffer(chunk, np.uint8).reshape(-1, pixels)
                    # A chunk has fewer than 2**24 images, so its sums fit 32 bits.
                    total += images.sum(0, np.uint32)
                    bar.update(len(images))
    mean = (total / records).reshape(shape)
    with staged(out.parent) as folder:
        (folder / out.name).write_bytes(mean.astype(MEAN).tobytes())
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
