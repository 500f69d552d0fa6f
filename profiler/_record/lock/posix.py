"""Each run shares a lock while it lasts, so only the first or the last can have it alone."""

import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

assert sys.platform != "win32"


@contextmanager
def sharing(path: Path, admit: Callable[[], None]) -> Iterator[bool]:
    process = os.getpid()
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if not (is_first := _take_alone(descriptor)):
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            # The last run may have removed this file since we opened it.
            if _is_at(descriptor, path):
                if is_first:
                    admit()
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                yield is_first
                return
        finally:
            # A fork shares the lock, and may outlive us.
            with suppress(OSError):
                if os.getpid() == process:
                    if _take_alone(descriptor) and _is_at(descriptor, path):
                        path.unlink()
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _take_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
