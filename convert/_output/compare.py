"""Whether earlier shards hold anything that new ones don't, in whatever order and shards."""

import hashlib
import math
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from .._format import HEADER, LABEL_BYTES, Shape, parse_header, partners
from .record import sample
from .shards import Shard

Examples = Iterable[tuple[bytes, int | None]]
"""Each image's pixels, and its label unless that is lost."""


class _Stored(NamedTuple):
    """An images file, as far as it is whole: converting again is the mend for a cut one."""

    path: Path
    shape: Shape
    records: int

    def read(self, rows: Iterable[int]) -> Iterator[tuple[bytes, int | None]]:
        size = math.prod(self.shape)
        labels = b"".join(path.read_bytes() for path in partners(self.path))[HEADER.size :]
        with self.path.open("rb") as file:
            for row in rows:
                file.seek(HEADER.size + row * size)
                label = labels[row * LABEL_BYTES : (row + 1) * LABEL_BYTES]
                is_whole = len(label) == LABEL_BYTES
                yield file.read(size), struct.unpack("<i", label)[0] if is_whole else None


def all_among(earlier: Sequence[Path], examples: Callable[[Shape], Examples]) -> bool:
    """Looks for a sample of the images files' examples among those of the same shape."""
    files = list(filter(None, map(_stored, earlier)))
    starts = [0, *accumulate(file.records for file in files)]
    rows = defaultdict(list)
    for position in sample(range(starts[-1])):
        index = bisect_right(starts, position) - 1
        rows[files[index]].append(position - starts[index])
    wanted = defaultdict(set)
    for file, own in rows.items():
        for pixels, label in file.read(own):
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
        yield from _Stored(folder / shard.images_name, shape, records).read(range(records))


def _stored(path: Path) -> _Stored | None:
    with path.open("rb") as file:
        header = parse_header(file.read(HEADER.size))
    if not header:
        return None
    complete = (path.stat().st_size - HEADER.size) // math.prod(header.shape)
    return _Stored(path, header.shape, min(header.records, complete))


def _digest(pixels: bytes) -> bytes:
    return hashlib.sha256(pixels).digest()
