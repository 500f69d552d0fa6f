"""The ways to tile a graph that the planner tries, from none to the finest."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._ir import Graph, Hardware
from .scans import unroll_over_large_values
from .simplify import inline_branches
from .tile import slice_arguments, tile_in_loops, unroll_tiles

_MOST_TILES_IN_FREE_BYTES = 32
_FINER = 2
# Planning and compiling take time for each unrolled tile. No loop can take the place of slices.
_MOST_GROWTH, _FEW_TILES, _MOST_TILES_FOR_SLICES = 2.5, 1000, 12_000


class Tiling(NamedTuple):
    kind: Literal["loops", "unrolled", "slices"]
    most_bytes: int
    loop_bytes: int = 0
    """The most that a loop may read and write."""
    finer: int = 1
    """So many times the tiles that it takes. Each is then quicker to compute again."""


def tilings_for(
    free_bytes: int, hardware: Hardware, *, in_slices: bool
) -> Iterator[list[Tiling | None]]:
    """Those of one size together. It is a power of two, so that nearby budgets share graphs."""
    yield [None]
    least = max(free_bytes // _MOST_TILES_IN_FREE_BYTES, hardware.least_tile_bytes)
    size = 1 << (max(free_bytes, least).bit_length() - 1)
    while size >= least:
        level = [Tiling("loops", size, rounded_down(free_bytes)), Tiling("unrolled", size)]
        if size >= _FINER * hardware.least_tile_bytes:
            level.insert(1, Tiling("unrolled", size, finer=_FINER))
        yield [*level, *([Tiling("slices", size)] if in_slices else [])]
        size //= 2


def tiled(graph: Graph, tiling: Tiling | None, effort: float) -> Graph:
    """The graph itself, if that tiling would change nothing, or take more than that effort."""
    if not tiling or max(graph.sizes, default=0) <= tiling.most_bytes:
        return graph
    inlined = inline_branches(graph, tiling.most_bytes)
    if tiling.kind == "loops":
        in_tiles = tile_in_loops(inlined, tiling.most_bytes, tiling.loop_bytes)
    elif tiling.kind == "unrolled":
        most_tiles = int(effort * _MOST_GROWTH * len(graph.ops)) + _FEW_TILES
        in_tiles = unroll_tiles(inlined, tiling.most_bytes, most_tiles, tiling.finer)
    else:
        inlined = unroll_over_large_values(inlined, tiling.most_bytes)
        in_tiles = slice_arguments(inlined, tiling.most_bytes, int(effort * _MOST_TILES_FOR_SLICES))
    return graph if in_tiles is inlined else in_tiles


def rounded_down(size: int) -> int:
    """To its four leading bits, so that nearly the same size is planned only once."""
    dropped = max(0, size.bit_length() - 4)
    return size >> dropped << dropped
