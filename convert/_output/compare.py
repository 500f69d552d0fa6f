"""Checks whether earlier shards hold any example that new ones lack, whatever their order."""

import hashlib
import math
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from .._format import HEADER, LABEL_BYTES, Shape, paired_files, parse_header
from .record import sample
from .shards import Shard

Examples = Iterable[tuple[bytes, int | None]]
"""Each image's pixels, and its label unless that is lost."""


class _ImagesFile(NamedTuple):
    """The complete records of an images file. A cut file is fine: converting again mends it."""

    path: Path
    shape: Shape
    records: int

    def read(self, rows: Iterable[int]) -> Iterator[tuple[bytes, int | None]]:
        size = math.prod(self.shape)
        labels = b"".join(path.read_bytes() for path in paired_files(self.path))[HEADER.size :]
        with self.path.open("rb") as file:
            for row in rows:
                file.seek(HEADER.size + row * size)
                label = labels[row * LABEL_BYTES : (row + 1) * LABEL_BYTES]
                is_whole = len(label) == LABEL_BYTES
                yield file.read(size), struct.unpack("<i", label)[0] if is_whole else None


def all_among(earlier: Sequence[Path], examples: Callable[[Shape], Examples]) -> bool:
    """Whether a sample of the earlier files' examples are all among `examples` of their shape."""
    files = list(filter(None, map(_images_file, earlier)))
    starts = [0, *accumulate(file.records for file in files)]
    rows = defaultdict(list)
    for position in sample(range(starts[-1])):
        index = bisect_right(starts, position) - 1
        rows[files[index]].append(position - starts[index])
    wanted = defaultdict(set)
    for file, file_rows in rows.items():
        for pixels, label in file.read(file_rows):
            wanted[file.shape].add((_digest(pixels), label))

    for shape, missing in wanted.items():
        for pixels, label in examples(shape):
            digest = _digest(pixels)
            missing -= {(digest, label), (digest, None)}
            if not missing:
                break
        if missing:
            return False
    return True


def examples_in(folder: Path, shards: Sequence[Shard]) -> Examples:
    for shard in shards:
        records, shape = shard.header.records, shard.header.shape
        yield from _ImagesFile(folder / shard.images_name, shape, records).read(range(records))


def _images_file(path: Path) -> _ImagesFile | None:
    with path.open("rb") as file:
        header = parse_header(file.read(HEADER.size))
    if not header:
        return None
    complete = (path.stat().st_size - HEADER.size) // math.prod(header.shape)
    return _ImagesFile(path, header.shape, min(header.records, complete))


def _digest(pixels: bytes) -> bytes:
    return hashlib.sha256(pixels).digest()
