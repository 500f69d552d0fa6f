"""Schedules a graph under several rematerialisation heuristics, and keeps the fastest result."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .._ir import Candidate, Group, read_write_bytes
from .packing import packed_need
from .pipeline import schedule_groups
from .remat import Heuristic
from .workspace import Algorithms

_WEIGHTS = ((0.5, 1, 4), (0.5, 1, 1), (1, 1, 4), (0.25, 1, 2), (0.5, 3, 2), (1, 1, 1), (0.5, 1, 16))
"""Each row is a heuristic's `distance_power`, `dependents_weight` and `offload_weight`."""
_SHARE_FOR_COPIES = 0.05
_FOR_STREAMS = ((4, 0.15), (16, 0.15), (4, 0.3), (16, 0.3), (1, 0.15))
_FOR_BUSY_STREAMS = ((16, 0.15), (16, 0.3), (4, 0.15), (64, 0.15), (16, 0.05), (4, 0.3))
"""Each row is an `offload_weight`, and the share of memory left to copies. The copy stream idles
unless streamed arrays can be fetched well ahead, and they may leave no time for other copies."""
_BUSY = 0.6
_GROUPS_PER_EFFORT = 200
"""For each so many groups, a heuristic makes one more eviction between two rankings."""
_MOST_GROUPS_SIMULATED = 12_000
"""The total over all heuristics, so a long graph gets fewer of them."""

Attempt = tuple[Heuristic, float]
"""A heuristic, and the share of the free bytes that it leaves to copies in flight."""


def heuristics_for(
    start: Candidate, recompute: bool, host_bytes: int, *, thorough: bool, has_rival: bool
) -> list[Attempt]:
    """The attempts to make, in order. Without a rival plan, the first is the likeliest to fit."""
    graph, groups = start.graph, len(start.schedule)
    count = max(1, _MOST_GROUPS_SIMULATED // max(1, groups)) if thorough else 1
    share = _SHARE_FOR_COPIES if thorough and host_bytes else 0
    per_ranking = 1 + groups // _GROUPS_PER_EFFORT
    attempts: list[Attempt] = []
    for distance, dependents, offload in _WEIGHTS[:count]:
        heuristic = Heuristic(
            recompute,
            host_bytes,
            distance,
            dependents,
            offload,
            per_ranking,
            gives_up=bool(attempts),
        )
        attempts.append((heuristic, share))
    first = attempts[0][0]
    if has_rival and (streamed := graph.streamed - graph.local_slices):
        # An array that is read only through its slices isn't copied itself.
        size = graph.bytes_of(streamed & graph.read_values)
        copy_seconds = size / start.costs.hardware.copy_bytes_per_second
        rows = _FOR_BUSY_STREAMS if copy_seconds > _BUSY * start.seconds else _FOR_STREAMS
        for_streams = [(replace(first, offload_weight=weight), share) for weight, share in rows]
        attempts = [*for_streams, attempts[0]] if thorough else for_streams[:1]
    if host_bytes and recompute:
        attempts.append((replace(first, host_bytes=0, gives_up=True), 0))
    return attempts


def fastest_schedule(
    start: Candidate,
    algorithms: Algorithms,
    attempts: Sequence[Attempt],
    to_beat: float,
    packed_bytes: float,
) -> Candidate | None:
    """The fastest result of the attempts, or None if none fits and takes under `to_beat` seconds.

    `start` runs each group once. A schedule whose holes take it over `packed_bytes` is returned
    only if there is no other.
    """
    graph, costs, free_bytes = start.graph, start.costs, start.free_bytes
    orders = algorithms.starting_points([a for a in start.schedule if isinstance(a, Group)])
    if any(
        read_write_bytes(graph, group) + costs.workspaces[group] > free_bytes
        for group in orders[-1]
    ):
        return None
    best: Candidate | None = None
    with_holes: Candidate | None = None
    for heuristic, share in attempts:
        target = int(free_bytes * (1 - share))
        for groups in orders:
            found = schedule_groups(start, groups, algorithms, heuristic, target, to_beat)
            if not found or found.peak_bytes > free_bytes or found.seconds >= to_beat:
                continue
            if found.host_bytes - start.host_bytes > heuristic.host_bytes:
                continue
            if packed_bytes == math.inf or packed_need(found) <= packed_bytes:
                best, to_beat = found, found.seconds
            elif not with_holes or found.seconds < with_holes.seconds:
                with_holes = found
        # If the first attempt finds nothing, the others would take long to fail too.
        if to_beat == math.inf and not with_holes:
            break
    return best or with_holes
