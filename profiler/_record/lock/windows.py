"""Each run keeps the file open while it lasts, so only the first or the last can delete it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

assert sys.platform == "win32"


@contextmanager
def sharing(path: Path, admit: Callable[[], None]) -> Iterator[bool]:
    gate = FileLock(f"{path}-gate")
    with gate:
        if is_first := _delete(path):
            admit()
        held = path.open("ab")
    try:
        yield is_first
    finally:
        held.close()
        with suppress(OSError), gate:
            _delete(path)


def _delete(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        return False
    return True
