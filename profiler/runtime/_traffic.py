"""One call's copies, and what it keeps in the tier below the device."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..plan._actions import Copy, Move
from ..plan._graph import Graph, Value
from ..pool._links import Link, LowerBlock
from ._host_array import HostArray


class Traffic:
    def __init__(self, graph: Graph, link: Link) -> None:
        self._graph, self._link = graph, link
        self._addresses: dict[Value, int] = {}
        self._blocks: dict[Value, LowerBlock] = {}  # of arguments, and of what overwrites them
        self._scratch: LowerBlock | None = None
        self._arrays: dict[Value, Any] = {}  # streamed from where they are
        self._in_flight: dict[Value, list[Any]] = {}
        self._being_read: dict[Value, Any] = {}

    def reserve(self, offsets: Mapping[Value, int], size: int, leaves: Sequence[Any]) -> None:
        """Takes all that the step needs of the lower tier, before anything is donated."""
        graph = self._graph
        if size:
            self._scratch = LowerBlock(self._link, size)
            start = self._scratch.address
            self._addresses = {value: start + offset for value, offset in offsets.items()}
        for value in graph.streamed - graph.fetched_parts:
            leaf = leaves[value]
            if isinstance(leaf, HostArray) and leaf._live_block().link is self._link:
                self._blocks[value] = leaf._live_block()
            else:
                self._arrays[value] = leaf
        for old in graph.state_below.values():
            if old in self._arrays:
                self._blocks[old] = LowerBlock(self._link, graph.sizes[old])
        self._blocks |= {new: self._blocks[old] for new, old in graph.state_below.items()}
        self._addresses |= {value: block.address for value, block in self._blocks.items()}

    def move_state_down(self) -> bool:
        """Donated state that lies elsewhere is copied, and deleted if it can be."""
        arriving = sorted(self._arrays.keys() & self._blocks.keys())
        for value in arriving:
            leaf = self._arrays.pop(value)
            self._blocks[value].write(np.ascontiguousarray(leaf, self._graph.avals[value].dtype))
            if hasattr(leaf, "delete"):
                leaf.delete()
        return bool(arriving)

    def perform(self, copy: Copy, array: Any) -> None:
        graph, value, link = self._graph, copy.value, self._link
        if copy.move in (Move.RELEASE, Move.AWAIT):
            tickets = self._in_flight[value]
            while tickets:
                link.fence(tickets.pop())
            return
        whole, offsets, size = _stretches(graph, value)
        if whole in self._arrays and whole not in self._being_read:
            source = np.ascontiguousarray(self._arrays[whole], graph.avals[whole].dtype)
            self._being_read[whole] = source.reshape(-1).view(np.uint8)
        tickets, address = self._in_flight.setdefault(value, []), array.unsafe_buffer_pointer()
        for offset in offsets:
            if whole in self._arrays:
                ticket = link.start_from(self._being_read[whole][offset : offset + size], address)
            else:
                below = self._addresses[whole] + offset
                ticket = link.start(copy.move is Move.OFFLOAD, address, below, size)
            tickets.append(ticket)
            address += size

    def results(self) -> dict[Value, HostArray]:
        graph = self._graph
        return {v: HostArray(graph.avals[v], self._blocks[v]) for v in graph.state_below}

    def close(self, *, failed: bool) -> None:
        """After this, no copy touches a block of the step or an array of the caller's."""
        # A failure may have come before a copy's ticket was noted.
        if failed or self._being_read:
            self._link.synchronize()
        for tickets in self._in_flight.values():
            while tickets:
                # The error that stopped the step says more than that of a copy left behind.
                with contextlib.suppress(OSError, RuntimeError):
                    self._link.fence(tickets.pop())
        if self._scratch:
            self._scratch.free()
        self._blocks.clear()


def _stretches(graph: Graph, value: Value) -> tuple[Value, Sequence[int], int]:
    """The array that a value's bytes lie in below, where each stretch starts, and their size."""
    if value not in graph.parts:
        return value, (0,), graph.sizes[value]
    array, axis, start = graph.parts[value]
    shape = graph.avals[array].shape
    stride = graph.sizes[array] // math.prod(shape[:axis])
    row = stride // shape[axis]
    return (
        array,
        range(start * row, graph.sizes[array], stride),
        graph.avals[value].shape[axis] * row,
    )
