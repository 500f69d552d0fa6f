"""Writes a converter's files, and puts them in place only when all of them are whole."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ._container import Header

CHUNK_BYTES = 4 << 20

Records = tuple[NDArray[np.uint8], NDArray[np.uint8]]
"""Some images, each flattened to a row, and their labels."""


@dataclass(frozen=True)
class Shard:
    images_name: str
    labels_name: str
    header: Header


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a folder to write in, whose files move to `folder` if the block ends well."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        yield Path(name)
        files = sorted(Path(name).iterdir())
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in files:
            path.replace(folder / path.name)


def write_shards(folder: Path, shards: Sequence[Shard], chunks: Iterator[Records]) -> None:
    """Deals the records out in order. The chunks hold just as many as the shards do."""
    images = labels = np.empty(0, np.uint8)
    with progress(sum(shard.header.records for shard in shards)) as bar:
        for shard in shards:
            with (
                (folder / shard.images_name).open("wb") as images_file,
                (folder / shard.labels_name).open("wb") as labels_file,
            ):
                wanted = shard.header.records
                images_file.write(shard.header.pack())
                labels_file.write(Header(wanted).pack())
                while wanted:
                    if not len(labels):
                        images, labels = next(chunks)
                    count = min(wanted, len(labels))
                    images_file.write(images[:count].tobytes())
                    labels_file.write(labels[:count].astype("<i4").tobytes())
                    images, labels, wanted = images[count:], labels[count:], wanted - count
                    bar.update(count)
    # A reader makes its last checks, such as a gzip file's checksum, once it is asked for more.
    next(chunks, None)


def write_classes(folder: Path, names: Sequence[str]) -> None:
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in names), encoding="utf-8")


def progress(images: int) -> "tqdm[NoReturn]":
    return tqdm(total=images, unit=" images", unit_scale=True, leave=False, disable=None)
