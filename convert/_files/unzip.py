"""Files that may be gzipped. Browsers unzip downloads and keep the name, so the content decides."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from .._errors import DataError
from .reading import FETCH_AGAIN, read_start


def is_gzip(path: Path) -> bool:
    return read_start(path).startswith(b"\x1f\x8b")


def unzipped(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path) if is_gzip(path) else path.open("rb"))


@contextmanager
def unzip_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} can't be unzipped: {error}.\n{FETCH_AGAIN}") from None
