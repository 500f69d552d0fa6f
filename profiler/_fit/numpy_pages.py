"""Frees the RAM of a NumPy array whose values have been copied to pinned memory.

Its owner still holds the array during the call that it is donated to, and may read it afterwards.
So its pages are swapped for a private mapping of a nameless file with the same bytes, which the
system keeps in RAM only while it has some to spare.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_BYTES = 1 << 20
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long


def page_out(array: NDArray[Any], folder: Path) -> None:
    """Leaves it alone if the disk is full, or if its memory isn't NumPy's or Python's own."""
    owner: Any = array
    while type(owner.base) is np.ndarray:
        owner = owner.base
    buffer = owner.base.obj if type(owner.base) is memoryview else owner.base
    is_plain = owner.flags.owndata or type(buffer) in (bytes, bytearray)
    if not (is_plain and array.flags.c_contiguous and array.nbytes >= _LEAST_BYTES):
        return
    skipped = -array.ctypes.data % mmap.PAGESIZE
    size = (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = array.reshape(-1).view(np.uint8)[skipped : skipped + size]
    with suppress(OSError):
        # As an optimiser's state is at first.
        if not pages.view(np.uint64).max():
            _map(pages.ctypes.data, size)
            return
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(pages.data)
            file.flush()
            _map(pages.ctypes.data, size, file.fileno())
        finalizer: Any = weakref.finalize(owner, _unmap_file, pages.ctypes.data, size, buffer)
        finalizer.atexit = False


def _unmap_file(address: int, size: int, buffer: bytes | bytearray | None) -> None:
    """Before the allocator gets the pages back, since it may count on fresh ones being zero."""
    values = None if buffer is None else ctypes.string_at(address, size)
    _map(address, size)
    if values:
        ctypes.memmove(address, values, size)


def _map(address: int, size: int, descriptor: int = -1) -> None:
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
