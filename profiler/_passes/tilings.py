"""The tilings of a graph that the planner tries, from none to the finest."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, Literal, NamedTuple

from .._ir import LOOPS, Graph, Hardware, Op
from .scans import unroll_over_large_values, unroll_over_streamed_stacks
from .simplify import inline_branches
from .sink import sink_into_bodies
from .tile import (
    LoopOptions,
    ops_in_loops,
    slice_arguments,
    slice_into_rows,
    tile_in_loops,
    unroll_tiles,
)

_MOST_TILES_IN_FREE_BYTES = 32
_FINER = 2
_FLOPS_PER_BYTE = 30
"""With more flops per byte moved, a device runs all of a light `cond`'s branches as fast as one."""
_WITH_LOOPS: Final = "loops", "wide", "sunk"
# Planning and compiling take time for each unrolled tile. No loop can take the place of slices.
_MOST_GROWTH, _FEW_TILES, _MOST_TILES_FOR_SLICES = 2.5, 1000, 12_000


class Tiling(NamedTuple):
    kind: Literal["loops", "wide", "sunk", "unrolled", "slices"]
    """"loops" are tile loops. "wide" ones also take in all that lies between their large values,
    even the program's own loops. "sunk" first sinks large values into the program's loops.
    "unrolled" writes each tile out, and "slices" also slices the arguments and results."""
    most_bytes: int
    """A larger value is tiled."""
    loop_bytes: int = 0
    """The most that a loop may read and write."""
    finer: int = 1
    """Multiplies the number of tiles, so that each is quicker to recompute."""
    is_last_resort: bool = False


def tilings_for(
    free_bytes: int, hardware: Hardware, *, in_slices: bool, is_last_resort: bool
) -> Iterator[list[Tiling | None]]:
    """A list of tilings for each size of tile, the largest first. Sizes are powers of two, so that
    nearby budgets share graphs."""
    yield [None]
    least = max(free_bytes // _MOST_TILES_IN_FREE_BYTES, hardware.least_tile_bytes)
    size = 1 << (max(free_bytes, least).bit_length() - 1)
    loop_bytes = rounded_down(free_bytes)
    while size >= least:
        level = [Tiling(kind, size, loop_bytes, 1, is_last_resort) for kind in _WITH_LOOPS]
        for finer in (_FINER, 1):
            if size >= finer * hardware.least_tile_bytes:
                level.append(Tiling("unrolled", size, 0, finer, is_last_resort))
        yield [*level, *([Tiling("slices", size)] if in_slices else [])]
        size //= 2


def tilings_like(
    winner: Tiling, levels: Iterable[list[Tiling | None]], count: int
) -> Iterator[list[Tiling | None]]:
    """`count` tilings of the winner's kind, from its size down, and then no tiling at all."""
    of_kind = (
        tiling for level in levels for tiling in level if tiling and tiling.kind == winner.kind
    )
    alike = (t for t in of_kind if t.finer == winner.finer and t.most_bytes <= winner.most_bytes)
    return ([tiling] for tiling in (*islice(alike, count), None))


def loops_over_more(graph: Graph, tiling: Tiling | None, hardware: Hardware) -> bool:
    """Whether the tiling's loops take in more operations than those for twice its size."""
    if not tiling or tiling.kind != "loops":
        return False
    options = LoopOptions(tiling.most_bytes, False, hardware.fuses_reductions)
    coarser = options._replace(most_bytes=2 * tiling.most_bytes)
    return len(ops_in_loops(graph, options)) > len(ops_in_loops(graph, coarser))


def tiled(graph: Graph, tiling: Tiling | None, hardware: Hardware, effort: float) -> Graph:
    """Applies the tiling. Returns the same graph if nothing changes, or it takes too much
    effort."""
    if not tiling or max(graph.sizes, default=0) <= tiling.most_bytes:
        return graph
    most_bytes = tiling.most_bytes
    options = LoopOptions(most_bytes, False, hardware.fuses_reductions)
    wide = options._replace(is_wide=True)

    def in_wide_loops() -> frozenset[Op]:
        """The operations that are better run a tile at a time than sunk into, or inlined."""
        has_loops = any(op.name in LOOPS for op in graph.ops) and not tiling.is_last_resort
        return ops_in_loops(graph, wide) if has_loops else frozenset()

    if tiling.kind == "wide":
        return tile_in_loops(graph, wide, tiling.loop_bytes)
    if tiling.kind == "sunk":
        sunk = sink_into_bodies(graph, most_bytes, in_wide_loops())
        return graph if sunk is graph else tile_in_loops(sunk, options, tiling.loop_bytes)
    inlined = inline_branches(graph, most_bytes)
    is_free = hardware.flops_per_second > _FLOPS_PER_BYTE * hardware.bytes_per_second
    if not is_free and tiling.kind != "slices" and any(op.name == "cond" for op in in_wide_loops()):
        inlined = graph
    if tiling.kind == "loops":
        in_tiles = tile_in_loops(inlined, options, tiling.loop_bytes)
    elif tiling.kind == "unrolled":
        most_tiles = int(effort * _MOST_GROWTH * len(graph.ops))
        # A small program that loops serve isn't made many times as slow to compile.
        if tiling.is_last_resort or not ops_in_loops(inlined, options):
            most_tiles += _FEW_TILES
        in_tiles = unroll_tiles(inlined, most_bytes, most_tiles, tiling.finer)
    else:
        inlined = unroll_over_large_values(inlined, most_bytes)
        in_tiles = slice_arguments(inlined, most_bytes, int(effort * _MOST_TILES_FOR_SLICES))
    return graph if in_tiles is inlined else in_tiles


def in_rows(graph: Graph, least_bytes: int, hardware: Hardware) -> Graph:
    """Unrolls the scans over streamed stacks, and slices those into rows, if they take more than
    `least_bytes`."""
    unrolled, stacks = unroll_over_streamed_stacks(graph, least_bytes)
    return slice_into_rows(unrolled, stacks, 2 * hardware.least_tile_bytes) if stacks else graph


def rounded_down(size: int) -> int:
    """Keeps the four leading bits, so that nearly equal sizes are planned only once."""
    dropped = max(0, size.bit_length() - 4)
    return size >> dropped << dropped
