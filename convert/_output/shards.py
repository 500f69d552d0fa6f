"""Writes records to shards, each a pair of an images file and a labels file."""

import math
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from .._errors import DataError
from .._format import HEADER, LABEL_BYTES, Header, Shape
from .._system import start_writing
from .._terminal import progress

MOST_SHARDS = 10_000

Records = tuple[bytes | memoryview, Sequence[int]]
"""The pixels of some images, and their labels."""


class Shard(NamedTuple):
    images_name: str
    labels_name: str
    header: Header


def single_shard(prefix: str, records: int, shape: Shape) -> Shard:
    return Shard(f"{prefix}_image.bin", f"{prefix}_label.bin", Header(records, *shape))


def numbered_shards(prefix: str, word: str, records: int, shape: Shape, shards: int) -> list[Shard]:
    """Each shard has `records // shards` records, and the last takes the rest."""
    if shards > MOST_SHARDS:
        raise DataError(f"{shards:,} shards are past the limit of {MOST_SHARDS:,}. Ask for fewer.")
    if shards > records:
        raise DataError(
            f"The {records:,} images of {prefix} can't fill {shards:,} shards. Ask for fewer."
        )
    each, rest = divmod(records, shards)
    return [
        Shard(
            f"{prefix}_{word}_{index}.bin",
            f"{prefix}_label_{index}.bin",
            Header(each + rest * (index == shards - 1), *shape),
        )
        for index in range(shards)
    ]


def write_shards(folder: Path, shards: Sequence[Shard], chunks: Iterable[Records]) -> None:
    with shard_writer(folder, shards) as write:
        write(0, chunks)


@contextmanager
def shard_writer(
    folder: Path, shards: Sequence[Shard], *, flush: bool = True
) -> Iterator[Callable[[int, Iterable[Records]], None]]:
    """Gives a function that writes records from a position on, counted through all the shards."""
    starts = [0, *accumulate(shard.header.records for shard in shards)]
    write_headers(folder, shards)

    def write(position: int, chunks: Iterable[Records]) -> None:
        for chunk, labels in chunks:
            pixels = memoryview(chunk)
            while labels:
                index = bisect_right(starts, position) - 1
                shard, row = shards[index], position - starts[index]
                count = min(len(labels), shard.header.records - row)
                size = count * math.prod(shard.header.shape)
                write_rows(folder, shard, row, (pixels[:size], labels[:count]), flush=flush)
                pixels, labels, position = pixels[size:], labels[count:], position + count
                advance(count)

    with progress(starts[-1]) as advance:
        yield write


def write_headers(folder: Path, shards: Sequence[Shard]) -> None:
    for shard in shards:
        (folder / shard.images_name).write_bytes(shard.header.pack())
        (folder / shard.labels_name).write_bytes(Header(shard.header.records).pack())


def write_rows(folder: Path, shard: Shard, row: int, records: Records, *, flush: bool) -> None:
    """Writes records from that row on. `flush` starts the disk on them, to shorten a later sync."""
    pixels, labels = records
    packed = struct.pack(f"<{len(labels)}i", *labels)
    offset = row * math.prod(shard.header.shape)
    _write_at(folder / shard.images_name, offset, memoryview(pixels), flush)
    _write_at(folder / shard.labels_name, row * LABEL_BYTES, memoryview(packed), False)


def _write_at(path: Path, offset: int, content: memoryview, flush: bool) -> None:
    with path.open("r+b", buffering=0) as file:
        start, written = file.seek(HEADER.size + offset), 0
        while written < len(content):
            written += file.write(content[written:])
        if flush:
            start_writing(file.fileno(), start, written)
