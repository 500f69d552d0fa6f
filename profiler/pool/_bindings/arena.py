"""The native allocator of one tier, as `native/arena.h` describes it."""

import ctypes
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .library import UNLIMITED, RangesReceiver, Stats, check, details, failure, native

_ALIGNMENT = 256


def padded(size: int) -> int:
    """The bytes that a block of this size takes, with its alignment."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class PoolStats:
    live_bytes: int
    peak_bytes: int
    """The most bytes that have been live at once."""
    reserved_bytes: int
    """What the pool holds, holes included."""
    largest_free_bytes: int
    """The largest block that could be allocated now within the limit."""
    allocations: int


class Arena:
    def __init__(self, handle: int | None) -> None:
        if not handle:
            raise failure()
        self.handle = handle

    @classmethod
    def on_device(cls, gpu: int) -> Self:
        return cls(native.shoehorn_open_device(_as_ordinal(gpu)))

    @classmethod
    def pinned(cls, gpu: int) -> Self:
        return cls(native.shoehorn_open_pinned(_as_ordinal(gpu)))

    @classmethod
    def on_host(cls) -> Self:
        return cls(native.shoehorn_open_host())

    @classmethod
    def in_file(cls, folder: Path) -> Self:
        # Resolving it also refuses a name that C would cut short.
        arena = cls(native.shoehorn_open_file(os.fsencode(folder.resolve())))
        weakref.finalize(arena, native.shoehorn_close, arena.handle).atexit = False
        if native.shoehorn_is_file_in_ram(arena.handle):
            warnings.warn(
                f"The folder {folder} is itself in RAM, so what spills to it saves no memory. "
                "Choose one on a disk, as spill_dir or TMPDIR.",
                stacklevel=3,
            )
        return arena

    def allocate(self, size: int) -> int:
        """The new block's address, or 0 if it doesn't fit."""
        return native.shoehorn_allocate(self.handle, size, None)

    def free(self, address: int) -> None:
        check(native.shoehorn_free(self.handle, address))

    def owns(self, address: int) -> bool:
        return native.shoehorn_owns(self.handle, address)

    def check_own(self) -> None:
        """Raises in the child of a fork, if the memory is still the parent's."""
        check(native.shoehorn_check_own(self.handle))

    def set_limit(self, limit: int) -> None:
        """Raises, and changes nothing, if live blocks hold more than that."""
        check(native.shoehorn_set_limit(self.handle, limit))

    def trim(self) -> None:
        native.shoehorn_trim(self.handle)

    def stats(self) -> Stats:
        stats = Stats()
        details(self.handle, stats)
        return stats

    def summary(self) -> PoolStats:
        stats = self.stats()
        return PoolStats(
            stats.live, stats.peak, stats.reserved, stats.largest_free, stats.allocations
        )

    def capacity(self) -> int:
        """The size of its memory, which is the limit where none is set."""
        return native.shoehorn_capacity(self.handle)

    def most_held(self) -> int:
        """The most that the arena could hold, by its limit and by what the system has left."""
        return min(self.stats().limit, self.obtainable())

    def obtainable(self) -> int:
        """What the arena holds and what the system has left, whatever the limit."""
        return native.shoehorn_obtainable(self.handle)

    @contextmanager
    def trace(self) -> Iterator[list[tuple[int, int]]]:
        """Yields a list that at the end has an address and a size for each allocation and free."""
        events: list[tuple[int, int]] = []
        native.shoehorn_start_trace(self.handle)
        try:
            yield events
        finally:
            receive = RangesReceiver(lambda b, n: events.extend((e.start, e.size) for e in b[:n]))
            native.shoehorn_end_trace(self.handle, receive)


def _as_ordinal(gpu: int) -> int:
    if not 0 <= operator.index(gpu) < 2**31:
        raise ValueError(f"{gpu} is not the number of a GPU. They are numbered from 0.")
    return int(gpu)


class Allocation:
    """A block that is freed with this object."""

    def __init__(self, arena: Arena, size: int, stream: int, owner: Any = None) -> None:
        """A stream must outlast its blocks, so the object that owns it is kept until the free."""
        self.arena, self._addresses, self._owners = arena, list[int](), {stream: owner}
        weakref.finalize(self, _free, arena, self._addresses, self._owners).atexit = False
        # Pinning takes long, so Ctrl-C is likely to be raised as it returns. With no bytecode
        # between the call and `extend`, the address is noted first, and the block isn't leaked.
        self._addresses.extend(
            filter(None, map(native.shoehorn_allocate, [arena.handle], [size], [stream]))
        )
        if not self._addresses:
            raise failure()

    @property
    def address(self) -> int:
        return self._addresses[0]

    def use_on(self, stream: int, owner: Any) -> None:
        if isinstance(self._owners.get(stream), int | None):
            self._owners[stream] = owner
        check(native.shoehorn_use_on(self.arena.handle, self.address, stream))

    def free(self) -> None:
        _free(self.arena, self._addresses, self._owners)


def _free(arena: Arena, addresses: list[int], owners: dict[int, Any]) -> None:
    if addresses:
        native.shoehorn_free(arena.handle, addresses.pop())


class Watch:
    """The most bytes that are live in an arena from now on."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._id = native.shoehorn_open_watch(arena.handle)

    def read(self, *, close: bool = False) -> int:
        return native.shoehorn_read_watch(self._arena.handle, self._id, close)


_ceilings: list[int] = []
_ceilings_lock = threading.Lock()


@contextmanager
def ceiling(live_bytes: int) -> Iterator[None]:
    """Refuses XLA whatever would bring an arena's live bytes above that. It holds on this thread,
    and on XLA's own, where the autotuner runs. Python's other threads are left alone."""

    def tell(for_this_thread: int) -> None:
        # This function needs no GIL.
        is_pythons = ctypes.pythonapi.PyGILState_GetThisThreadState
        native.shoehorn_set_ceiling(for_this_thread, min(_ceilings, default=UNLIMITED), is_pythons)

    # Even a ceiling that refuses nothing keeps the autotuner's refusals out of the log.
    live_bytes = min(live_bytes, UNLIMITED - 1)
    try:
        with _ceilings_lock:
            _ceilings.append(live_bytes)
            tell(live_bytes)
        yield
    finally:
        with _ceilings_lock:
            _ceilings.remove(live_bytes)
            tell(UNLIMITED)
