"""MNIST's IDX files, as they are downloaded or unzipped."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._container import DataError, Header
from ._output import CHUNK_BYTES, Records, Shard, staged, write_shards

_PREFIXES = {"train": "train", "test": "t10k"}
_UNSIGNED_BYTES = 0x800
_LONGEST_SIDE = 4096
_FETCH_AGAIN = "The download was probably cut short or damaged: fetch it again."


def convert_mnist(source: Path, out: Path) -> list[Shard]:
    with ExitStack() as files:
        splits = []
        for split, prefix in _PREFIXES.items():
            images = _IdxFile(source / f"{prefix}-images-idx3-ubyte", 3, files)
            labels = _IdxFile(source / f"{prefix}-labels-idx1-ubyte", 1, files)
            if images.records != labels.records:
                raise DataError(
                    f"{images.path} has {images.records:,} images, but {labels.path} has "
                    f"{labels.records:,} labels.\nThey aren't a pair: fetch both again."
                )
            header = Header(images.records, 1, *images.shape)
            shard = Shard(f"mnist_{split}_image.bin", f"mnist_{split}_label.bin", header)
            splits.append((shard, _read(images, labels)))
        with staged(out) as folder:
            for shard, chunks in splits:
                write_shards(folder, [shard], chunks)
    return [shard for shard, _ in splits]


class _IdxFile:
    """A big-endian magic number and shape, then unsigned bytes."""

    def __init__(self, plain: Path, rank: int, files: ExitStack) -> None:
        zipped = plain.with_name(f"{plain.name}.gz")
        self.path = plain if plain.is_file() else zipped
        if not self.path.is_file():
            raise DataError(
                f"{plain} is missing, and so is {zipped.name}.\n"
                "Name the folder that holds MNIST's four files."
            )
        opener: Any = gzip.open if self.path is zipped else open
        self._file = files.enter_context(opener(self.path, "rb"))
        layout = struct.Struct(f">{rank + 1}I")
        magic, records, *shape = layout.unpack(self._exactly(layout.size, "its header"))
        if magic != _UNSIGNED_BYTES + rank:
            kind = "images" if rank == 3 else "labels"
            raise DataError(f"{self.path} is not an IDX file of {kind}. Fetch it again.")
        if not records or not all(0 < side <= _LONGEST_SIDE for side in shape):
            raise DataError(
                f"{self.path} gives the shape {(records, *shape)}. It takes at least one record, "
                f"and sides of 1 to {_LONGEST_SIDE:,} pixels."
            )
        self.records: int = records
        self.shape: list[int] = shape

    def take(self, count: int) -> NDArray[np.uint8]:
        where = f"the {self.records:,} records that its header promises"
        chunk = self._exactly(count * math.prod(self.shape), where)
        return np.frombuffer(chunk, np.uint8).reshape(count, -1)

    def expect_end(self) -> None:
        if self._read(1):
            raise DataError(
                f"{self.path} goes on after the {self.records:,} records that its header "
                "promises.\nIt is damaged: fetch it again."
            )

    def _exactly(self, size: int, where: str) -> bytes:
        chunk = self._read(size)
        if len(chunk) < size:
            raise DataError(f"{self.path} ends inside {where}.\n{_FETCH_AGAIN}")
        return chunk

    def _read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{self.path} can't be unzipped: {error}.\n{_FETCH_AGAIN}") from None


def _read(images: _IdxFile, labels: _IdxFile) -> Iterator[Records]:
    step = max(1, CHUNK_BYTES // math.prod(images.shape))
    for start in range(0, images.records, step):
        count = min(step, images.records - start)
        yield images.take(count), labels.take(count).ravel()
    images.expect_end()
    labels.expect_end()
