"""Packs blocks whose lifetimes are known into few addresses.

First fit as blocks arrive fragments badly. In a better order, such as the largest first, it mostly
ends within a few percent of the live bytes. Where single blocks are a large part of the room it
doesn't, and a search finds the order.
"""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..pool._library import native

_Key = TypeVar("_Key", bound=Hashable)
_ROUNDS = 6
_RESTARTS = 32
_STEPS_PER_SEARCH = 2_000_000
_MOST_BLOCKS_SEARCHED = 1000
# Smaller blocks would only multiply the search's choices.
_SEARCHED_BLOCKS_IN_ROOM = 4096


class Block(NamedTuple):
    first: int
    last: int
    size: int


_Order = Callable[[Block], tuple[float, ...]]
_ORDERS: tuple[_Order, ...] = (
    lambda block: (-block.size, block.first - block.last),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1),),
    lambda block: (-block.size * (block.last - block.first + 1) ** 0.5,),
    lambda block: (-block.last, block.first),
)


def pack(
    results: Mapping[_Key, Block], others: Mapping[_Key, Block], top: int, effort: int = 1
) -> tuple[int, dict[_Key, int]]:
    """The end and the offsets of the first packing that is within `top`, or else of the tightest.

    Results come in the order of birth and last to the end. They lie lowest, and no block spans the
    border above them. `effort` multiplies both the number of searches and their length.
    """
    packings = _packings(results, others, top, effort)
    reach, offsets = next(packings)
    while reach > top and (packing := next(packings, None)):
        if packing[0] < reach:
            reach, offsets = packing
    return reach, offsets


def _packings(
    results: Mapping[_Key, Block], others: Mapping[_Key, Block], top: int, effort: int
) -> Iterator[tuple[int, dict[_Key, int]]]:
    blocks, border = {**results, **others}, sum(block.size for block in results.values())

    def packing(queue: Iterable[_Key]) -> tuple[int, dict[_Key, int]]:
        keys = [*results, *queue]
        offsets = dict(zip(keys, first_fit([blocks[key] for key in keys], border), strict=True))
        return max((offsets[key] + blocks[key].size for key in keys), default=0), offsets

    may_fit = _most_live(blocks.values()) <= top
    queues = [sorted(others, key=lambda key: order(others[key])) for order in _ORDERS]
    for _ in range(_ROUNDS if may_fit else 1):
        for queue in queues:
            reach, offsets = packing(queue)
            yield reach, offsets
            # Blocks that end too high go first in the next round.
            queue.sort(key=lambda key: offsets[key] + blocks[key].size <= top)
    if may_fit:
        yield from map(packing, _searched_queues(list(results.values()), others, top, effort))


def _searched_queues(
    results: Sequence[Block], others: Mapping[_Key, Block], top: int, effort: int
) -> Iterator[list[_Key]]:
    """From the bottom up, first fit puts no block higher than the search did."""
    by_size = sorted(others, key=lambda key: -others[key].size)
    large = [key for key in by_size if others[key].size * _SEARCHED_BLOCKS_IN_ROOM >= top]
    if len(large) > _MOST_BLOCKS_SEARCHED:
        return
    small = by_size[len(large) :]
    below_small = top - _most_live(others[key] for key in small)
    for order in (*_ORDERS, *map(_shaken_order, range(_RESTARTS * effort))):
        queue = sorted(large, key=lambda key: order(others[key]))
        if found := stack([others[key] for key in queue], results, below_small, effort):
            yield [queue[index] for index in np.argsort(found, kind="stable")] + small


def _shaken_order(seed: int) -> _Order:
    """A search that starts badly rarely recovers, so many short ones beat a long one."""
    rng = random.Random(seed)
    power, spread = rng.uniform(0, 3), rng.uniform(0, 0.7)
    return lambda block: (
        -block.size * (block.last - block.first + 1) ** power * rng.lognormvariate(0, spread),
    )


def _most_live(blocks: Iterable[Block]) -> int:
    changes = sorted(
        change
        for block in blocks
        for change in ((block.first, block.size), (block.last + 1, -block.size))
    )
    return max(accumulate(size for _, size in changes), default=0)


def stack(
    blocks: Sequence[Block], results: Sequence[Block], top: int, effort: int = 1
) -> list[int] | None:
    """Searches for offsets that end within `top`, above results that lie in the order of birth."""
    rows = _as_rows(blocks)
    ends = np.cumsum([0, *(result.size for result in results)], dtype=np.int64)
    offsets = ends[np.searchsorted([result.first for result in results], rows[1::3], "right")]
    steps = effort * _STEPS_PER_SEARCH
    is_found = native.shoehorn_stack(
        rows.ctypes.data, len(blocks), int(ends[-1]), top, steps, offsets.ctypes.data
    )
    return offsets.tolist() if is_found else None


def first_fit(blocks: Sequence[Block], border: int = 0) -> list[int]:
    """The lowest offset for each block in turn, at which it doesn't span the border."""
    rows = _as_rows(blocks)
    offsets = np.empty(len(blocks), np.int64)
    native.shoehorn_first_fit(rows.ctypes.data, len(blocks), border, offsets.ctypes.data)
    return offsets.tolist()


def _as_rows(blocks: Sequence[Block]) -> NDArray[np.int64]:
    """As the native loops read them."""
    return np.fromiter(chain.from_iterable(blocks), np.int64)
