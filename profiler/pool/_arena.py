"""The native allocator of one tier, as `native/arena.h` describes it."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from ._library import UNLIMITED, Range, Stats, native

_ALIGNMENT = 256


def padded(size: int) -> int:
    """The addresses that a block of this size takes."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Arena:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def allocate(self, size: int) -> int:
        """The new block's address, or 0 if there is no room."""
        return native.shoehorn_allocate(self.handle, size)

    def free(self, address: int) -> None:
        if not native.shoehorn_free(self.handle, address):
            raise ValueError(f"No block of this pool starts at {address:#x}.")

    def owns(self, address: int) -> bool:
        return native.shoehorn_owns(self.handle, address)

    def set_limit(self, limit: int) -> bool:
        """Returns false, and changes nothing, if live blocks hold more than that."""
        return native.shoehorn_set_limit(self.handle, limit)

    def trim(self) -> None:
        native.shoehorn_trim(self.handle)

    def stats(self) -> Stats:
        stats = Stats()
        native.shoehorn_stats(self.handle, stats)
        return stats

    def obtainable(self) -> int:
        """What the arena holds and what the system has left, whatever the limit."""
        return native.shoehorn_obtainable(self.handle)

    def lease(self, size: int, *, from_top: bool) -> int:
        """Sets addresses aside for expected blocks. Returns the first, or 0."""
        return native.shoehorn_lease(self.handle, size, from_top)

    def end_leases(self) -> None:
        native.shoehorn_end_leases(self.handle)

    def expect(self, blocks: "ctypes.Array[Range]") -> None:
        """This thread's next request for each of these sizes goes to the address beside it."""
        native.shoehorn_expect(self.handle, blocks, len(blocks))

    def granted(self) -> list[tuple[int, int]]:
        """The address and size of each block that this thread got since it called `expect`."""
        blocks = (Range * native.shoehorn_granted(self.handle, None, 0))()
        native.shoehorn_granted(self.handle, blocks, len(blocks))
        return [(block.start, block.size) for block in blocks]


class Watch:
    """The live bytes of an arena from now on."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._id = native.shoehorn_open_watch(arena.handle)

    def read(self, *, close: bool = False) -> list[int]:
        """The most bytes live in each of some equal runs of allocations and frees."""
        samples = (ctypes.c_size_t * native.shoehorn_most_samples())()
        count = native.shoehorn_read_watch(self._arena.handle, self._id, close, samples)
        return samples[:count]


def as_ranges(rows: NDArray[np.int64]) -> "ctypes.Array[Range]":
    """A view of rows of an address and a size, for `Arena.expect`."""
    # NumPy declares the buffer protocol only from Python 3.12 on.
    return (Range * len(rows)).from_buffer(rows)  # type: ignore[arg-type]


_ceilings: list[int] = []
_ceilings_lock = threading.Lock()


@contextmanager
def ceiling(live_bytes: int) -> Iterator[None]:
    """Refuses whatever would bring an arena's live bytes above that, to this thread and to XLA's
    own, on which its autotuner runs. Python's other threads are left alone."""

    def tell(own: int) -> None:
        # This function needs no GIL.
        is_pythons = ctypes.pythonapi.PyGILState_GetThisThreadState
        native.shoehorn_set_ceiling(own, min(_ceilings, default=UNLIMITED), is_pythons)

    try:
        with _ceilings_lock:
            _ceilings.append(live_bytes)
            tell(live_bytes)
        yield
    finally:
        with _ceilings_lock:
            _ceilings.remove(live_bytes)
            tell(UNLIMITED)
