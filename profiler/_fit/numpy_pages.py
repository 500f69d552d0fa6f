"""Frees the RAM of a NumPy array whose values have been copied to pinned memory.

Its owner still holds the array during the call that it is donated to, and may read it afterwards.
So its pages are swapped for a private mapping of a nameless file with the same bytes, which the
system keeps in RAM only while it has some to spare.

The allocator must get ordinary pages back, since it may count on fresh ones being zero. A finalizer
can't see to that: NumPy 2.6 frees an array's memory before it runs one. So whatever owns the memory
is kept alive here, until nothing else refers to it.
"""

import ctypes
import errno
import gc
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEAST_BYTES = 1 << 20
_MAP_FIXED = 0x10
_OLDEST_GENERATION = 2


class _Owner(NamedTuple):
    memory: Any
    spans: list[tuple[int, int]]
    """The address and the size of each mapping. Several arrays may lie in one buffer."""

    @property
    def references(self) -> int:
        return sys.getrefcount(self.memory)

    def unmap_files(self) -> None:
        """Puts ordinary pages back, except where a resize has moved the memory away."""
        memory = self.memory
        whole = memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.uint8)
        for address, size in self.spans:
            if 0 <= address - whole.ctypes.data <= whole.nbytes - size:
                _map(address, size)


_UNUSED = _Owner(object(), []).references
_owners: dict[int, _Owner] = {}


def page_out(array: NDArray[Any], folder: Path) -> None:
    """Swaps the array's pages for a file's, unless the disk is full, or its memory isn't NumPy's or
    Python's own."""
    memory = _memory_of(array)
    if memory is None or not array.flags.c_contiguous or array.nbytes < _LEAST_BYTES:
        return
    skipped = -array.ctypes.data % mmap.PAGESIZE
    size = (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = array.reshape(-1).view(np.uint8)[skipped : skipped + size]
    with suppress(OSError):
        # All zeros, as an optimiser's state is at first, need no file.
        if not pages.view(np.uint64).max():
            _map(pages.ctypes.data, size)
            return
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(pages.data)
            file.flush()
            if _on_collection not in gc.callbacks:
                gc.callbacks.append(_on_collection)
            owner = _owners.setdefault(id(memory), _Owner(memory, []))
            owner.spans.append((pages.ctypes.data, size))
            _map(pages.ctypes.data, size, file.fileno())


def release_unused() -> None:
    """Frees what was paged out and has been dropped since, with its files."""
    for key, owner in _owners.copy().items():
        # The garbage collector may call this on any thread, and only one takes each owner.
        if owner.references == _UNUSED and _owners.pop(key, None) is not None:
            owner.unmap_files()


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
        release_unused()


def _memory_of(array: NDArray[Any]) -> object:
    """The object that owns the array's memory, or None if that is another library's."""
    while type(array.base) is np.ndarray:
        array = array.base
    if array.flags.owndata:
        return array
    base: Any = array.base
    buffer = base.obj if type(base) is memoryview else base
    return buffer if type(buffer) in (bytes, bytearray) else None


def _map(address: int, size: int, descriptor: int = -1) -> None:
    """Maps a file over these pages, or without a descriptor zeros."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "Pages are swapped only on Linux, where JAX has CUDA")
    remap = ctypes.CDLL(None, use_errno=True).mmap
    remap.restype = ctypes.c_ssize_t
    remap.argtypes = ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | mmap.MAP_ANONYMOUS * (descriptor < 0)
    if remap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
