"""Gives every block of a step its address ahead of time.

First fit as blocks arrive fragments badly. With all lifetimes known, it can take them in a better
order, such as the largest first, and then ends within a few percent of the live bytes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from ..pool._arena import padded
from ..pool._library import native
from ._actions import Schedule, Stage, tensors_of
from ._graph import Graph, Value

_Key = tuple[int, Value | None]
_ROUNDS = 6


class Block(NamedTuple):
    first: int
    last: int
    size: int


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


_ORDERS: tuple[Callable[[Block], tuple[float, ...]], ...] = (
    lambda block: (-block.size, block.first - block.last),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1),),
    lambda block: (-block.size * (block.last - block.first + 1) ** 0.5,),
    lambda block: (-block.last, block.first),
)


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
    top = aim - unplaced
    packings = _packings(results, others, top)
    reach, offsets = next(packings)
    while reach > top and (packing := next(packings, None)):
        if packing[0] < reach:
            reach, offsets = packing
    return Placement(offsets, results_bytes, reach - results_bytes, unplaced)


def _packings(
    results: dict[_Key, Block], others: dict[_Key, Block], top: int
) -> Iterator[tuple[int, dict[_Key, int]]]:
    """The end and the offsets for each order. Blocks that end too high go first in a retry."""
    blocks, border = results | others, sum(block.size for block in results.values())
    changes = sorted(
        change
        for block in blocks.values()
        for change in ((block.first, block.size), (block.last + 1, -block.size))
    )
    most_live = max(accumulate(size for _, size in changes), default=0)
    queues = [sorted(others, key=lambda key: order(others[key])) for order in _ORDERS]
    for _ in range(_ROUNDS if most_live <= top else 1):
        for queue in queues:
            keys = [*results, *queue]
            offsets = dict(zip(keys, first_fit([blocks[key] for key in keys], border), strict=True))
            ends = {key: offsets[key] + blocks[key].size for key in keys}
            yield max(ends.values(), default=0), offsets
            queue.sort(key=lambda key: ends[key] <= top)


def first_fit(blocks: Sequence[Block], border: int = 0) -> list[int]:
    """The lowest offset for each block in turn, at which it doesn't span the border."""
    rows = np.fromiter(chain.from_iterable(blocks), np.int64)
    offsets = np.empty(len(blocks), np.int64)
    native.shoehorn_place(rows.ctypes.data, len(blocks), border, offsets.ctypes.data)
    return offsets.tolist()
