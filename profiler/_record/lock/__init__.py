"""Tells a run whether others are recording in the folder that it names."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

if sys.platform == "win32":
    from .windows import sharing
else:
    from .posix import sharing

# A file, since NFS shares a folder's lock with no other machine.
_LOCK = ".shoehorn-lock"


def joining(run: Path, admit: Callable[[], None]) -> AbstractContextManager[bool]:
    """Yields whether no other run is recording there. If so, `admit` runs first, and may raise."""
    return sharing(run / _LOCK, admit)
