"""The one interface to every kind of memory."""

import os
import tempfile
from pathlib import Path
from typing import Self

from .._sizes import Size, parse_size
from ._bindings import UNLIMITED, Arena, PoolStats
from ._block import Block, Kind, Stream


class Tier:
    """Memory of one kind, which grows on demand. One of the four class methods opens it.

    A process has one tier for the host and two for each GPU, and JAX's arrays lie in the same ones.
    """

    def __init__(self, arena: Arena, kind: Kind) -> None:
        self._arena, self._kind = arena, kind

    @classmethod
    def device(cls, gpu: int = 0) -> Self:
        return cls(Arena.on_device(gpu), "device")

    @classmethod
    def pinned(cls, gpu: int = 0) -> Self:
        """Memory of the host that this GPU copies to and from while both go on working."""
        return cls(Arena.pinned(gpu), "pinned")

    @classmethod
    def host(cls) -> Self:
        return cls(Arena.on_host(), "host")

    @classmethod
    def file(cls, folder: str | os.PathLike[str] | None = None) -> Self:
        """A new file without a name, by default in the temporary folder.

        It goes with this tier and its blocks, or with the process.
        """
        return cls(Arena.in_file(Path(tempfile.gettempdir() if folder is None else folder)), "file")

    def allocate(self, size: Size, stream: Stream = None) -> Block:
        """A block that isn't cleared. If it doesn't fit, `MemoryError` says what holds the memory.

        Args:
            size: Bytes, or text such as "1.5GiB".
            stream: The CUDA stream that will use it, by default the default one.
        """
        is_empty = size == 0 and not isinstance(size, bool)
        return Block(self._arena, self._kind, 0 if is_empty else parse_size(size), stream)

    def set_limit(self, limit: Size | None) -> None:
        """Caps what the tier holds, holes included, in whole pages. `None` lifts the cap."""
        self._arena.set_limit(UNLIMITED if limit is None else parse_size(limit, "limit"))

    def stats(self) -> PoolStats:
        return self._arena.summary()

    def trim(self) -> None:
        """Gives unused memory back to the system."""
        self._arena.trim()

    def __repr__(self) -> str:
        return f"<{self._kind} Tier, {self.stats()}>"
