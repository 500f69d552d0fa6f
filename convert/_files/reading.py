"""Reads a file's start, and recognises what a failed download or checkout left in its place."""

import re
from pathlib import Path

from .._errors import DataError

# A chunk stays in the processor's cache between its reading and its writing.
CHUNK_BYTES = 768 << 10
START_BYTES = 512
FETCH_AGAIN = "The download was probably cut short or damaged: fetch it again."

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|title|h1)", re.I)
_LFS_POINTER = b"version https://git-lfs"


def refuse_placeholder(name: Path | str, start: bytes) -> None:
    """Raises if a file's first bytes show that the data never arrived."""
    if not start:
        raise DataError(f"{name} is empty.\nA download or a copy probably failed: fetch it again.")
    if _WEB_PAGE.match(start):
        raise DataError(
            f"{name} is an HTML page, not data.\nThe server probably answered with an error or a "
            "login form: check the address, and fetch it again."
        )
    if start.startswith(_LFS_POINTER):
        raise DataError(
            f"{name} is a Git LFS pointer, not the data that it points to.\n"
            "Run `git lfs pull` in its repository."
        )


def read_start(path: Path) -> bytes:
    """A file's first bytes. Raises if it is missing, empty, a web page or a Git LFS pointer."""
    file_size(path)
    with path.open("rb") as file:
        start = file.read(START_BYTES)
    refuse_placeholder(path, start)
    return start


def file_size(path: Path) -> int:
    if not path.is_file():
        raise DataError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
    return path.stat().st_size
