"""An IDX file: a big-endian magic number and shape, then unsigned bytes."""

import math
import struct
from contextlib import ExitStack
from pathlib import Path

from .._errors import DataError
from .._files import FETCH_AGAIN, START_BYTES, is_gzip, refuse_placeholder, unzip_errors, unzipped
from .._format import LONGEST_SIDE

_UNSIGNED_BYTES = 0x800
_KINDS = {3: "images", 1: "labels"}
# Deflate's highest compression ratio, which bounds the size of a gzipped file's content.
_MOST_INFLATION = 1032


class IdxFile:
    def __init__(self, path: Path, rank: int, files: ExitStack) -> None:
        self.path = path
        self._file = files.enter_context(unzipped(path))
        refuse_placeholder(path, self._read(START_BYTES))
        self._file.seek(0)
        (magic,) = struct.unpack(">I", self._read_exactly(4, "its header"))
        if magic != _UNSIGNED_BYTES + rank:
            other = _KINDS.get(magic - _UNSIGNED_BYTES)
            raise DataError(
                f"{path} is not an IDX file of {_KINDS[rank]}"
                + (f", but of {other}.\nGive it its own name." if other else ".\nFetch it again.")
            )
        records, *shape = struct.unpack(f">{rank}I", self._read_exactly(4 * rank, "its header"))
        if not records or not all(0 < side <= LONGEST_SIDE for side in shape):
            raise DataError(
                f"{path} gives the shape {(records, *shape)}. It takes at least one record, "
                f"and sides of 1 to {LONGEST_SIDE:,} pixels.\nIt is damaged: fetch it again."
            )
        self.records: int = records
        self.shape: list[int] = shape
        self._expected = f"the {records:,} records that its header promises"
        most_bytes = path.stat().st_size * (_MOST_INFLATION if is_gzip(path) else 1)
        if self._file.tell() + records * math.prod(shape) > most_bytes:
            raise DataError(f"{path} ends inside {self._expected}.\n{FETCH_AGAIN}")

    def take(self, count: int) -> bytes:
        """Reads the next `count` records."""
        return self._read_exactly(count * math.prod(self.shape), self._expected)

    def expect_end(self) -> None:
        if self._read(1):
            raise DataError(
                f"{self.path} goes on after {self._expected}.\nIt is damaged: fetch it again."
            )

    def _read_exactly(self, size: int, where: str) -> bytes:
        chunk = self._read(size)
        if len(chunk) < size:
            raise DataError(f"{self.path} ends inside {where}.\n{FETCH_AGAIN}")
        return chunk

    def _read(self, size: int) -> bytes:
        with unzip_errors(self.path):
            return self._file.read(size)
