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
_MAP_FIXED, _MREMAP_TO_ADDRESS = 0x10, 3

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mremap.argtypes = *[ctypes.c_size_t] * 3, ctypes.c_int, ctypes.c_size_t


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
            finalizer: Any = weakref.finalize(owner, _unmap_file, pages.ctypes.data, size, buffer)
            finalizer.atexit = False
            _map(pages.ctypes.data, size, file.fileno())


def _unmap_file(address: int, size: int, buffer: object) -> None:
    """Before the allocator gets the pages back, since it may count on fresh ones being zero. A
    buffer may outlast its array, so its values are swapped in with the pages."""
    fresh = _map(0, size)
    if buffer is not None:
        ctypes.memmove(fresh, address, size)
    _checked(_libc.mremap(fresh, size, size, _MREMAP_TO_ADDRESS, address))


def _map(address: int, size: int, descriptor: int = -1) -> int:
    """Anywhere, for an address of zero. Without a descriptor, the pages are zeros."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED * bool(address) | mmap.MAP_ANONYMOUS * (descriptor < 0)
    return _checked(
        _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    )


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
