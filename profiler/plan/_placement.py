"""Gives every block of a step its address ahead of time."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._ir import Graph, Schedule, Stage, Value, tensors_of
from ..pool._arena import padded
from ._packing import Block, pack

_Key = tuple[int, Value | None]


@dataclass(frozen=True)
class Placement:
    """Offsets below `results_bytes` lie in one range of addresses, and the others in a second.

    The first ends up full of results. The second is empty after the step, so the next step finds it
    whole. Small results have no offset: the pool puts them beside other small arrays.
    """

    offsets: Mapping[_Key, int]
    """By the position of an action and the value that it writes, or None for its workspace."""
    results_bytes: int
    working_bytes: int
    unplaced_bytes: int

    @property
    def extent(self) -> int:
        return self.results_bytes + self.working_bytes + self.unplaced_bytes


def place(graph: Graph, schedule: Schedule, workspaces: Mapping[Stage, int], aim: int) -> Placement:
    """Stops looking for a tighter placement once one is within `aim`."""
    end = len(schedule)
    results: dict[_Key, Block] = {}
    others: dict[_Key, Block] = {}
    unplaced = 0
    for tensor in tensors_of(graph, schedule):
        size = padded(graph.new_bytes[tensor.value])
        if tensor.last == end and graph.is_small(tensor.value):
            unplaced += size
        elif size:
            blocks = results if tensor.last == end else others
            blocks[tensor.first, tensor.value] = Block(tensor.first, tensor.last, size)
    for position, action in enumerate(schedule):
        if isinstance(action, Stage) and workspaces[action]:
            others[position, None] = Block(position, position, padded(workspaces[action]))

    results_bytes = sum(block.size for block in results.values())
    reach, offsets = pack(results, others, aim - unplaced)
    return Placement(offsets, results_bytes, reach - results_bytes, unplaced)
