"""Tells a run whether others are recording in the folder that it names."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A file, since NFS shares a folder's lock with no other machine.
_LOCK = ".shoehorn-lock"


@contextmanager
def joining(run: Path, admit: Callable[[], None]) -> Iterator[bool]:
    """Gives whether this run is the first there. If so, `admit` may raise before others go on.

    Each run shares the lock while it lasts, so one that can have it alone is the first or the last.
    """
    path, process = run / _LOCK, os.getpid()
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
