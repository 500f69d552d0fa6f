"""Runs the passes from remat to overlap under several heuristics, and keeps the best result."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .._ir import Candidate, Group, read_write_bytes
from .overlap import finish_before_callbacks, overlap_copies
from .packing import packed_need
from .remat import Heuristic, rematerialise
from .workspace import Algorithms

_WEIGHTS = ((0.5, 1, 4), (0.5, 1, 1), (1, 1, 4), (0.25, 1, 2), (0.5, 3, 2), (1, 1, 1), (0.5, 1, 16))
"""The heuristic's `distance_power`, `dependents_weight` and `offload_weight`."""
_SHARE_FOR_COPIES = 0.05
_FOR_STREAMS = ((4, 0.15), (16, 0.15), (4, 0.3), (16, 0.3), (1, 0.15))
_FOR_BUSY_LINK = ((16, 0.15), (16, 0.3), (4, 0.15), (64, 0.15), (16, 0.05), (4, 0.3))
"""The `offload_weight`, and the share for copies. The link idles unless streamed arrays can be
fetched well ahead, and they may leave it no time for other copies."""
_BUSY = 0.6
_GROUPS_PER_EFFORT = 200
"""For each so many groups, the heuristic ranks its values less often."""
_MOST_GROUPS_SIMULATED = 12_000
"""By all the heuristics together."""

Attempt = tuple[Heuristic, float]
"""With the share of the free bytes that it leaves to copies in flight."""


def heuristics_for(
    start: Candidate, recompute: bool, host_bytes: int, *, thorough: bool, has_rival: bool
) -> list[Attempt]:
    """Without a rival, the first is the likeliest to fit."""
    graph, groups = start.graph, len(start.schedule)
    count = max(1, _MOST_GROUPS_SIMULATED // max(1, groups)) if thorough else 1
    share = _SHARE_FOR_COPIES if thorough and host_bytes else 0
    per_ranking = 1 + groups // _GROUPS_PER_EFFORT
    tries: list[Attempt] = []
    for distance, dependents, offload in _WEIGHTS[:count]:
        heuristic = Heuristic(
            recompute, host_bytes, distance, dependents, offload, per_ranking, gives_up=bool(tries)
        )
        tries.append((heuristic, share))
    first = tries[0][0]
    if has_rival and (streamed := graph.streamed - graph.local_slices):
        # Not those that lie on the host only as the array of their slices.
        size = graph.bytes_of(streamed & graph.read_values)
        link_seconds = size / start.costs.hardware.link_bytes_per_second
        rows = _FOR_BUSY_LINK if link_seconds > _BUSY * start.seconds else _FOR_STREAMS
        own = [(replace(first, offload_weight=weight), share) for weight, share in rows]
        tries = [*own, tries[0]] if thorough else own[:1]
    if host_bytes and recompute:
        tries.append((replace(first, host_bytes=0, gives_up=True), 0))
    return tries


def fastest_schedule(
    start: Candidate,
    algorithms: Algorithms,
    tries: Sequence[Attempt],
    to_beat: float,
    packed_bytes: float,
) -> Candidate | None:
    """`start` runs each group once. None if nothing fits its free bytes in less than that time.
    A schedule whose holes take it over `packed_bytes` is returned only if all do."""
    graph, costs, free_bytes = start.graph, start.costs, start.free_bytes
    orders = algorithms.starting_points([a for a in start.schedule if isinstance(a, Group)])
    if any(
        read_write_bytes(graph, group) + costs.workspaces[group] > free_bytes
        for group in orders[-1]
    ):
        return None
    best: Candidate | None = None
    with_holes: Candidate | None = None
    for heuristic, share in tries:
        aim = int(free_bytes * (1 - share))
        for groups in orders:
            if schedule := rematerialise(graph, groups, costs, aim, heuristic, to_beat):
                schedule = algorithms.fastest_that_fit(graph, schedule, aim)
                schedule = overlap_copies(graph, schedule, costs, free_bytes)
                found = replace(start, schedule=finish_before_callbacks(schedule))
                if found.peak_bytes > free_bytes or found.seconds >= to_beat:
                    continue
                if found.host_bytes - start.host_bytes > heuristic.host_bytes:
                    continue
                if packed_bytes == math.inf or packed_need(found) <= packed_bytes:
                    best, to_beat = found, found.seconds
                elif not with_holes or found.seconds < with_holes.seconds:
                    with_holes = found
        # Where the first fails, the others would take long to fail too.
        if to_beat == math.inf and not with_holes:
            break
    return best or with_holes
