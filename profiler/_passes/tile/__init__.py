"""Tiling: the operations on large values run a tile at a time."""

from .accumulators import unrounded
from .random import draw_at, is_elementwise_generator
from .rule import Call, TilingRule, with_item
from .rules import all_rules, call_of, has_rule
from .tiler import tile_in_loops
from .unroll import slice_arguments, unroll_tiles

__all__ = [
    "Call",
    "TilingRule",
    "all_rules",
    "call_of",
    "draw_at",
    "has_rule",
    "is_elementwise_generator",
    "slice_arguments",
    "tile_in_loops",
    "unroll_tiles",
    "unrounded",
    "with_item",
]
