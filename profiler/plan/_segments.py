"""Drops whole segments of the way up to the peak, and makes each again on the way down.

This is the checkpointing of Chen et al. (arXiv 1604.06174), with its borders where the fewest
bytes cross. It takes linear time, and it treats repeated blocks alike, so that their stages share
executables. A network of thousands of layers needs both.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .._ir import Action, Costs, Graph, Stage, Tensor, Value, live_bytes, memory_profile, tensors_of
from .._passes import keep_what_fits, last_chances_to_recompute

_SEGMENTS_IN_ROOM = (2, 3, 5, 8)


def recompute_segments(
    graph: Graph, nodes: Sequence[Stage], costs: Costs, room: int
) -> list[Action] | None:
    turn = int(memory_profile(graph, nodes, costs.workspaces).argmax())
    deadlines = last_chances_to_recompute(graph, nodes)
    last_use = {t.value: t.last for t in tensors_of(graph, nodes)}
    # How long each value would live if nothing came after the peak.
    on_the_way_up = {v: Tensor(v, at, at) for at in range(turn) for v in nodes[at].writes}
    for position, node in enumerate(nodes[: turn + 1]):
        for value in node.reads:
            if value in on_the_way_up:
                on_the_way_up[value].last = position
    droppable = [t for v, t in on_the_way_up.items() if deadlines.get(v, -1) >= last_use[v]]
    after_birth = [Tensor(t.value, t.first + 1, t.last) for t in droppable]
    crossing = live_bytes(graph, after_birth, turn + 1)
    saved = [Tensor(t.value, t.first + 1, turn) for t in droppable if last_use[t.value] > turn]
    saved_before = live_bytes(graph, saved, turn + 1)

    for count in _SEGMENTS_IN_ROOM:
        segments = np.searchsorted(
            _borders(saved_before, crossing, room // count), np.arange(turn + 1), "right"
        ).tolist()
        dropped = {
            t.value: segments[t.first] for t in droppable if segments[t.first] == segments[t.last]
        }
        schedule = _with_repeats(nodes, turn, dropped, last_use)
        if memory_profile(graph, schedule, costs.workspaces).max() <= room:
            return keep_what_fits(graph, schedule, costs, room)
    return None


def _borders(saved_before: NDArray[np.int64], crossing: NDArray[np.int64], most: int) -> list[int]:
    """Each segment saves between half and all of `most` bytes. What is left at the end is one."""
    borders = [0]
    while saved_before[-1] - (start := saved_before[borders[-1]]) > most:
        low, high = np.searchsorted(saved_before, (start + most // 2, start + most), "right")
        window = crossing[low : max(low + 1, high)]
        borders.append(int(low + len(window) - 1 - window[::-1].argmin()))
    return borders


def _with_repeats(
    nodes: Sequence[Stage], turn: int, dropped: dict[Value, int], last_use: dict[Value, int]
) -> list[Action]:
    """`dropped` gives the segment of each value that isn't kept past the turn."""
    made_at = {value: position for position in range(turn) for value in nodes[position].writes}
    wanted: dict[int, list[Value]] = defaultdict(list)
    for value, segment in dropped.items():
        if last_use[value] > turn:
            wanted[segment].append(value)

    schedule: list[Action] = list(nodes[: turn + 1])
    for node in nodes[turn + 1 :]:
        stack = [v for read in node.reads if read in dropped for v in wanted.pop(dropped[read], ())]
        again = set()
        while stack:
            if (position := made_at[stack.pop()]) not in again:
                again.add(position)
                stack += [value for value in nodes[position].reads if value in dropped]
        schedule += [*(nodes[position] for position in sorted(again)), node]
    return schedule
