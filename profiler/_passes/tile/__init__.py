"""Tiling: the operations on large values run a tile at a time.

`rules` says along which axes each primitive can be tiled, `axes` chooses among those, and
`grouping` orders the tiled operations. `tiler` then writes them as loops, or `unroll` tile by tile.
"""

from .accumulators import unrounded
from .random import draw_at
from .rows import slice_into_rows
from .rule import Call, TilingRule, with_item
from .rules import all_rules, call_of, has_rule
from .tiler import LoopOptions, ops_in_loops, tile_in_loops
from .unroll import slice_arguments, unroll_tiles

__all__ = [
    "Call",
    "LoopOptions",
    "TilingRule",
    "all_rules",
    "call_of",
    "draw_at",
    "has_rule",
    "ops_in_loops",
    "slice_arguments",
    "slice_into_rows",
    "tile_in_loops",
    "unroll_tiles",
    "unrounded",
    "with_item",
]
