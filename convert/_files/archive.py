"""Reads files alike whether they lie in a folder or in a tar archive, which is never unpacked."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from .._errors import DataError
from .reading import CHUNK_BYTES, FETCH_AGAIN, START_BYTES

_MOST_MEMBERS = 10_000


class Member(NamedTuple):
    """A file in a folder or in an archive."""

    where: str
    """Its name in messages."""
    size: int
    start: bytes
    """Its first bytes."""
    open: Callable[[], AbstractContextManager[Any]]


def plain_member(path: Path) -> Member:
    with path.open("rb") as file:
        start = file.read(START_BYTES)
    return Member(str(path), path.stat().st_size, start, partial(path.open, "rb"))


@contextmanager
def open_archive(
    path: Path, wanted: Collection[str]
) -> Iterator[tuple[dict[str, Member], set[str]]]:
    """Yields the wanted files by base name, in the archive's order, and the names of all files.

    A tar has no index, so this reads it to its end. Reading the members in their order is a second
    pass, and any other order costs more.
    """
    # A conversion from a folder starts sooner without these.
    import tarfile

    from .unzip import unzip_errors, unzipped

    members: dict[str, Member] = {}
    names = set()
    try:
        with (
            unzip_errors(path),
            unzipped(path) as stream,
            tarfile.open(fileobj=stream, mode="r:") as archive,
        ):
            for count, info in enumerate(archive):
                if count == _MOST_MEMBERS:
                    raise DataError(
                        f"{path} has more than {_MOST_MEMBERS:,} files.\nName the data set's own "
                        "archive."
                    )
                if not info.isfile():
                    continue
                name = PurePosixPath(info.name).name
                names.add(name)
                if name in members:
                    raise DataError(f"{path} has two files called {name}.\nUnpack the right one.")
                if name in wanted:
                    opener: Any = partial(archive.extractfile, info)
                    stream.seek(info.offset_data)
                    start = stream.read(min(info.size, START_BYTES))
                    members[name] = Member(f"{info.name} in {path}", info.size, start, opener)
            # The checksum of gzip lies behind the end of the tar.
            while stream.read(CHUNK_BYTES):
                pass
            yield members, names
    except tarfile.TarError as error:
        raise DataError(
            f"{path} is not a whole .tar.gz or .tar: {error}.\n"
            + (FETCH_AGAIN if names else "Name the data set's folder, or fetch its archive again.")
        ) from None
