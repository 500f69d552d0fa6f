"""Decides which further tilings are worth the time that it takes to write and schedule them."""

from .._ir import Candidate, Graph, Group
from .tilings import Tiling

_FAST, _SLOW = 1.25, 1.3
"""Slowdowns against the unchanged step. Only a slow plan is worth trying many small tiles for."""
_LONG = 5000
"""In a graph with more operations, further tiles take long to plan, and are tried only if
needed."""
_SLICES_IN_FREE_BYTES = 12


def slowdown_of(best: Candidate, unchanged_seconds: float) -> float:
    """The plan's time over the unchanged step's. Waits for streamed arrays don't count, since no
    tiling avoids them."""
    if not best.graph.streamed - best.graph.local_slices:
        return best.seconds / unchanged_seconds
    groups = (action for action in best.schedule if isinstance(action, Group))
    return sum(best.costs.seconds[group] for group in groups) / unchanged_seconds


def is_slow(slowdown: float) -> bool:
    return slowdown >= _SLOW


def may_beat(graph: Graph, tiling: Tiling, best: Candidate, slowdown: float) -> bool:
    """Whether the tiling is promising enough to try against the best plan so far."""
    if tiling.kind == "slices":
        return bool(graph.streamed)
    if _is_long_and_fast(best, slowdown):
        return tiling.kind == "loops"
    if is_slow(slowdown):
        return True
    # These kinds analyse every loop's body, which takes long.
    if tiling.kind in ("wide", "sunk") and not has_tiles(best):
        return False
    return tiling.finer == 1


def waits_for_last_resort(graph: Graph, tiling: Tiling | None, in_loops: Graph) -> bool:
    """Whether to put off an unrolled tiling. Where tile loops of its size didn't fit, unrolled
    tiles seldom do, and in a very long graph they are slow to fail."""
    is_unrolled = tiling is not None and tiling.kind == "unrolled" and not tiling.is_last_resort
    return is_unrolled and in_loops is not graph and len(graph.ops) > 2 * _LONG


def patience(best: Candidate, slowdown: float, *, has_scans: bool) -> int:
    """How many sizes of tiles in a row may gain nothing. Below zero, no more are tried."""
    if _is_long_and_fast(best, slowdown):
        return -1
    if best.graph.is_tiled and len(best.graph.ops) > _LONG:
        return 0 if slowdown > _SLOW**2 else -1
    # The first tiles are often too few to help, and a scan's stack fits only whole.
    return int(has_scans or (slowdown > _SLOW and not best.graph.is_tiled))


def sizes_to_try_again(best: Candidate) -> int:
    """How many sizes of the winning tiling to try again, once more state stays on the device."""
    return 1 if len(best.graph.ops) > _LONG else 2


def has_slices_left(graph: Graph, level: list[Tiling | None], free_bytes: int) -> bool:
    """Whether a streamed array is still large for the budget at this size of tiles. The step would
    wait for its copy, and it would pack badly."""
    largest = max((graph.sizes[value] for value in graph.streamed & graph.read_values), default=0)
    size = level[0].most_bytes if level[0] else largest
    return min(largest, size) > free_bytes / _SLICES_IN_FREE_BYTES


def has_tiles(candidate: Candidate) -> bool:
    return any(saving.how == "tile" for saving in candidate.savings)


def _is_long_and_fast(best: Candidate, slowdown: float) -> bool:
    return len(best.graph.ops) > 2 * _LONG and slowdown < _FAST
