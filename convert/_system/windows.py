"""The file and process primitives of Windows. `posix.py` says what each function promises."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import filelock
import psutil

assert sys.platform == "win32"

NOT_IN_NAMES = '/\\:*?"<>|'
NOT_IN_NAMES_TEXT = 'a slash, any of \\ : * ? " < > |,'
FEWER_CORES = "Run on fewer cores, with `start /b /wait /affinity 1` before the command."

# The most that `ProcessPoolExecutor` takes here.
_MOST_WORKERS = 61
_PAUSES_SECONDS = 0.01, 0.1, 0.5, 1, 2
# In the C runtime's fcntl.h. Python doesn't export it.
_O_OBTAIN_DIR = 0x2000


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Locks a file in the temporary folder that is named after the path.

    Windows can't lock a folder, nor move one that has an open file in it.
    """
    name = hashlib.sha256(os.fsencode(os.path.normcase(path.resolve()))).hexdigest()[:32]
    file = Path(tempfile.gettempdir(), f"shoehorn-{name}.lock")
    try:
        held = filelock.FileLock(file).acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError(f"{path} is locked") from None
    with held:
        yield


def move(source: Path, target: Path) -> Path:
    """Retries for a few seconds, since a virus scanner opens each new file, which blocks a move."""
    for seconds in _PAUSES_SECONDS:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(seconds)
    return source.replace(target)


def sync(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            # Not every file system can flush a folder.
            with suppress(OSError):
                _flush(path, _O_OBTAIN_DIR)
        else:
            _flush(path)


def start_writing(descriptor: int, start: int, size: int) -> None:
    """Windows takes no such hint."""


def usable_cores() -> int:
    return min(len(psutil.Process().cpu_affinity()) or 1, _MOST_WORKERS)


def interrupts_held() -> AbstractContextManager[None]:
    """There is no mask to inherit. A worker ignores Ctrl-C once it has started."""
    return nullcontext()


def _flush(path: Path, flags: int = 0) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
