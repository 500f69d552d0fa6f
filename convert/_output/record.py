"""The record of what a folder's shards were converted from.

`docs/reference/data.md` has the format.
"""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._errors import DataError

RECORD_FILE, _VERSION = ".shoehorn-sources.json", 1
_SAMPLE = 1000
_STAMPED_BYTES = 64 << 10

_Item = TypeVar("_Item")


class Stamp(NamedTuple):
    """A file's size and a checksum of its start. Unlike a time or an inode, it survives a copy."""

    size: int
    start_crc: int


class RecordEntry(NamedTuple):
    """What one conversion read and wrote."""

    data_set: str
    sources: dict[str, Stamp]
    """A sample of the source files, by absolute path."""
    deleted: bool
    """Whether `-d` deleted the sources."""
    files: dict[str, Stamp]
    """The files that it wrote, by name."""

    def lost_sources(self) -> list[str]:
        return [path for path, expected in self.sources.items() if stamp(Path(path)) != expected]


class Record(NamedTuple):
    conversions: dict[str, RecordEntry]
    """By the prefix of their files."""
    classes_prefix: str | None = None
    """The conversion that last wrote `classes.txt`, or took it away."""
    classes_crc: int | None = None
    """The checksum of the `classes.txt` that it wrote."""


def read_record(folder: Path) -> Record:
    """A damaged record counts as none, which only makes the converters more careful."""
    path = folder / RECORD_FILE
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("version") <= _VERSION:
            conversions = {}
            for prefix, entry in fields.pop("conversions").items():
                data_set, sources, deleted, files = RecordEntry(**entry)
                conversions[prefix] = RecordEntry(
                    data_set, _stamps(sources), deleted, _stamps(files)
                )
            return Record(conversions, **fields)
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Record({})
    raise DataError(f"{path} was written by a later Shoehorn.\nUpgrade, or name another folder.")


def write_record(folder: Path, record: Record) -> None:
    conversions = {prefix: entry._asdict() for prefix, entry in record.conversions.items()}
    fields = {"version": _VERSION, **record._asdict(), "conversions": conversions}
    (folder / RECORD_FILE).write_text(json.dumps(fields), "ascii")


def stamp(path: Path) -> Stamp:
    try:
        with path.open("rb") as file:
            return Stamp(os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_STAMPED_BYTES)))
    except OSError:
        return Stamp(-1, 0)


def sample(items: Sequence[_Item]) -> Sequence[_Item]:
    """About a thousand evenly spaced items at most."""
    return items[:: 1 + len(items) // (_SAMPLE + 1)]


def _stamps(fields: Any) -> dict[str, Stamp]:
    return {name: Stamp(*map(int, values)) for name, values in fields.items()}
