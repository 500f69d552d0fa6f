"""One call's copies, and what it keeps in the tier below its devices."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._ir import Copy, Graph, Move, Value
from ..pool._links import LowerBlock
from ..pool._pool import link_below
from ._devices import shard_of
from ._host_array import HostArray


class Traffic:
    def __init__(self, graph: Graph, devices: Sequence[jax.Device]) -> None:
        self._graph = graph
        self._lanes = {device: _Lane(graph, device) for device in devices}

    def reserve(self, offsets: Mapping[Value, int], size: int, leaves: Sequence[Any]) -> None:
        """Takes all that the step needs of the lower tier, before anything is donated."""
        for lane in self._lanes.values():
            lane.reserve(offsets, size, leaves)

    def move_state_down(self) -> bool:
        """Donated state that lies elsewhere is copied, and deleted if it can be."""
        moved = {id(leaf): leaf for lane in self._lanes.values() for leaf in lane.move_state_down()}
        for leaf in moved.values():
            if hasattr(leaf, "delete"):
                leaf.delete()
        return bool(moved)

    def perform(self, copy: Copy, array: Any) -> None:
        if copy.move in (Move.RELEASE, Move.AWAIT):
            for lane in self._lanes.values():
                lane.fence(copy.value)
        elif self._graph.mesh:
            for device, address in _jax.buffers_of(array):
                self._lanes[device].start(copy, address)
        else:
            (lane,) = self._lanes.values()
            lane.start(copy, array.unsafe_buffer_pointer())

    def results(self) -> dict[Value, HostArray]:
        graph, lanes = self._graph, self._lanes.items()
        # An argument that is overwritten in parts stands for its result, whose type may differ.
        made = {graph.parts[v].array: v for v in graph.results if v in graph.parts}
        results = {}
        for value in graph.state_below:
            form = graph.form(value).update(weak_type=graph.avals[made.get(value, value)].weak_type)
            results[value] = HostArray(form, {device: lane.blocks[value] for device, lane in lanes})
        return results

    def close(self, *, failed: bool) -> None:
        """After this, no copy touches a block of the step or an array of the caller's."""
        for lane in self._lanes.values():
            lane.close(failed=failed)


class _Lane:
    """One device's."""

    def __init__(self, graph: Graph, device: jax.Device) -> None:
        self._graph, self._device, self._link = graph, device, link_below(device)
        self.blocks: dict[Value, LowerBlock] = {}  # of arguments, and of what overwrites them
        self._addresses: dict[Value, int] = {}
        self._scratch: LowerBlock | None = None
        self._arrays: dict[Value, Any] = {}  # streamed from where they are
        self._in_flight: dict[Value, list[Any]] = {}
        self._being_read: dict[Value, Any] = {}

    def reserve(self, offsets: Mapping[Value, int], size: int, leaves: Sequence[Any]) -> None:
        graph = self._graph
        if size:
            self._scratch = LowerBlock(self._link, size)
            start = self._scratch.address
            self._addresses = {value: start + offset for value, offset in offsets.items()}
        for value in graph.streamed - graph.fetched_parts:
            leaf = leaves[value]
            if isinstance(leaf, HostArray) and (block := self._block_of(leaf, value)):
                self.blocks[value] = block
            else:
                self._arrays[value] = leaf
        for old in graph.state_below.values():
            if old in self._arrays:
                self.blocks[old] = LowerBlock(self._link, graph.sizes[old])
        self.blocks |= {new: self.blocks[old] for new, old in graph.state_below.items()}
        self._addresses |= {value: block.address for value, block in self.blocks.items()}

    def move_state_down(self) -> list[Any]:
        arriving = sorted(self._arrays.keys() & self.blocks.keys())
        for value in arriving:
            self.blocks[value].write(self._on_host(value))
        return [self._arrays.pop(value) for value in arriving]

    def start(self, copy: Copy, address: int) -> None:
        link, tickets = self._link, self._in_flight.setdefault(copy.value, [])
        whole, offsets, size = _stretches(self._graph, copy.value)
        if whole in self._arrays and whole not in self._being_read:
            self._being_read[whole] = self._on_host(whole).reshape(-1).view(np.uint8)
        for offset in offsets:
            if whole in self._arrays:
                ticket = link.start_from(self._being_read[whole][offset : offset + size], address)
            else:
                below = self._addresses[whole] + offset
                ticket = link.start(copy.move is Move.OFFLOAD, address, below, size)
            tickets.append(ticket)
            address += size

    def fence(self, value: Value) -> None:
        tickets = self._in_flight[value]
        while tickets:
            self._link.fence(tickets.pop())

    def close(self, *, failed: bool) -> None:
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
        self.blocks.clear()

    def _block_of(self, leaf: HostArray, value: Value) -> LowerBlock | None:
        """If it can be streamed from where it lies."""
        blocks = leaf._live_blocks()
        if not leaf._is_held_as(self._graph.form(value)):
            return None
        block = blocks[self._device] if self._graph.mesh else next(iter(blocks.values()))
        return block if block.link is self._link else None

    def _on_host(self, value: Value) -> Any:
        leaf, form = self._arrays[value], self._graph.form(value)
        shard = shard_of(leaf, form, self._device) if self._graph.mesh else leaf
        return np.ascontiguousarray(shard, form.dtype)


def _stretches(graph: Graph, value: Value) -> tuple[Value, Sequence[int], int]:
    """The array that a value's bytes lie in below, where each stretch starts, and their size."""
    if value not in graph.parts:
        return value, (0,), graph.sizes[value]
    array, axis, start = graph.parts[value]
    shape = graph.shape_on_device(array)
    stride = graph.sizes[array] // math.prod(shape[:axis])
    row = stride // shape[axis]
    return (
        array,
        range(start * row, graph.sizes[array], stride),
        graph.avals[value].shape[axis] * row,
    )
