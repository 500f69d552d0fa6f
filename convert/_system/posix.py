"""The file and process primitives of Linux and macOS."""

import errno
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

assert sys.platform != "win32"

NOT_IN_NAMES, NOT_IN_NAMES_TEXT = "/", "a slash"
FEWER_CORES = (
    "Run on fewer cores, with `taskset -c 0` before the command."
    if sys.platform == "linux"
    else "Free some, and run it again."
)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Locks a file or folder until the block or the process ends. It may be moved meanwhile.

    Without `wait`, raises `BlockingIOError` if it is locked already.
    """
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def move(source: Path, target: Path) -> Path:
    return source.replace(target)


def sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        with _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network file systems have no such call for a folder.
                if error.errno != errno.EINVAL or not path.is_dir():
                    raise
    if sys.platform == "darwin":
        # There, fsync leaves the bytes in the drive's cache. This empties all of that cache.
        for path in paths[-1:]:
            with suppress(OSError), _opened(path) as descriptor:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def start_writing(descriptor: int, start: int, size: int) -> None:
    """Asks the disk to start on these bytes, and doesn't wait."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Blocks SIGINT. A child started in the block inherits that, so only the parent sees Ctrl-C."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
