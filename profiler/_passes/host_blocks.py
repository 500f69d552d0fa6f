"""The host memory that a simulated step holds. A block goes after its value's last prefetch."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

from .._ir import Value


class HostBlocks:
    def __init__(self) -> None:
        self.sizes: dict[Value, int] = {}
        """The blocks that aren't known to be free."""
        self.taken_bytes = 0
        self._freed: list[tuple[int, int]] = []  # each freed block's position and size
        self._freed_bytes = [0]  # running totals of those sizes

    def take(self, value: Value, size: int) -> None:
        self.sizes[value] = size
        self.taken_bytes += size

    def free(self, positions: Mapping[Value, int]) -> None:
        if positions:
            self._freed += [(at, self.sizes.pop(value)) for value, at in positions.items()]
            self._freed.sort()
            self._freed_bytes = [0, *accumulate(size for _, size in self._freed)]

    def held_since(self, position: int) -> int:
        """The bytes taken, less those freed before this position. A copy starts as soon as its
        value is made, so it can't reuse a block that is freed later."""
        return self.taken_bytes - self._freed_bytes[bisect_left(self._freed, (position, 0))]
