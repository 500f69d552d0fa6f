"""Cuts a schedule of nodes into runs, each of which is compiled as one stage.

A long stage saves launches and lets XLA fuse. But it holds all that it reads until it ends, and all
that it writes from its start. A dynamic programme finds the cheapest cuts under a cap on that.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import accumulate, chain

import numpy as np

from .._ir import (
    LIBRARY_CALLS,
    LOOPS,
    Action,
    Copy,
    Costs,
    Graph,
    Op,
    Schedule,
    Stage,
    Tensor,
    make_stage,
    tensors_of,
)
from ._repeats import cut_into_repeats, join_frequent_pairs

_MOST_NODES = 128
_LONGEST_CUT_AT_ONCE = 6000
_LAUNCHES_PER_OUTPUT = 0.1
# A cut between nodes that XLA could fuse costs this share of the shorter side's time.
_LOST_FUSION = 0.3
_UNFUSED = LIBRARY_CALLS | LOOPS


class Cutter:
    def __init__(self, graph: Graph, schedule: Schedule, costs: Costs) -> None:
        self.graph, self.schedule = graph, schedule
        self._output_seconds = _LAUNCHES_PER_OUTPUT * costs.hardware.launch_seconds
        self._cut_seconds = _cut_seconds(schedule, costs)
        self._workspaces = [costs.workspaces[a] if isinstance(a, Stage) else 0 for a in schedule]
        self._born: dict[int, list[Tensor]] = defaultdict(list)
        self._dying: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in tensors_of(graph, schedule):
            self._born[tensor.first].append(tensor)
            self._dying[tensor.last].append(tensor)
        positions = range(len(schedule))
        changes = (self._bytes(self._born[at]) - self._bytes(self._dying[at]) for at in positions)
        self._live_before = [0, *accumulate(changes)]
        self._earliest_starts = self._find_earliest_starts()
        self._merged: dict[range, Action] = {}

    def cut_all(self, cap: int) -> list[range]:
        end = len(self.schedule)
        return self.cut(range(end), cap) if end <= _LONGEST_CUT_AT_ONCE else self._cut_alike(cap)

    def cut(self, run: range, cap: int, longest: int = _MOST_NODES) -> list[range]:
        """A single node may exceed the cap."""
        width = min(longest, len(run))
        # A row is a stage that ends at the present node. The last row starts there too.
        seconds = np.full(width, np.inf)
        at_edges = np.zeros(width, np.int64)
        inside = np.zeros((width, width), np.int64)
        total, starts = 0.0, {}
        for position in run:
            seconds[:-1], at_edges[:-1] = seconds[1:], at_edges[1:]
            inside[:-1, :-1] = inside[1:, 1:]
            seconds[-1] = total + self._cut_seconds[position]
            at_edges[-1], inside[-1] = self._live_before[position], 0
            inside[:, -1] = self._workspaces[position]
            seconds += self._output_seconds * len(self._born[position])
            at_edges += self._bytes(self._born[position])
            for tensor in self._dying[position]:
                if (rows := width - (position - tensor.first)) > 0:
                    size = self.graph.new_bytes[tensor.value]
                    seconds[:rows] -= self._output_seconds
                    at_edges[:rows] -= size
                    inside[:rows, rows - 1 :] += size
            seconds[: max(0, width - 1 - (position - self._earliest_starts[position]))] = np.inf
            fits = at_edges + inside.max(1) <= cap
            fits[-1] = True
            row = int(np.where(fits, seconds, np.inf).argmin())
            total, starts[position + 1] = seconds[row], position - (width - 1 - row)

        runs, stop = [], run.stop
        while stop > run.start:
            runs.append(range(starts[stop], stop))
            stop = starts[stop]
        return runs[::-1]

    def seconds_lost(self, runs: Iterable[range]) -> float:
        return sum(
            self._cut_seconds[run.start] + self._output_seconds * len(self.merge(run).writes)
            for run in runs
        )

    def merge(self, run: range) -> Action:
        if run not in self._merged:
            nodes = [a for a in self.schedule[run.start : run.stop] if isinstance(a, Stage)]
            ops = (op for node in nodes for op in node.ops)
            writes = (t.value for at in run for t in self._born[at] if t.last >= run.stop)
            picks = (pick for node in nodes for pick in node.picks)
            merged = (
                make_stage(self.graph, ops, writes, picks) if nodes else self.schedule[run.start]
            )
            self._merged[run] = merged
        return self._merged[run]

    def estimate_workspace(self, run: range) -> int:
        peak = live = 0
        for position in run:
            live += self._bytes(t for t in self._born[position] if t.last < run.stop)
            peak = max(peak, live + self._workspaces[position])
            live -= self._bytes(t for t in self._dying[position] if t.first >= run.start)
        return peak

    def _cut_alike(self, cap: int) -> list[range]:
        numbers: dict[Hashable, int] = {}
        looks = [
            numbers.setdefault(self._look(at), len(numbers)) for at in range(len(self.schedule))
        ]
        runs = cut_into_repeats(looks, self._cut_seconds)
        parts = (
            [run] if len(run) <= _MOST_NODES and self._fits(run, cap) else self.cut(run, cap)
            for run in runs
        )
        return join_frequent_pairs(
            list(chain.from_iterable(parts)), looks, lambda run: self._fits(run, cap)
        )

    def _look(self, position: int) -> Hashable:
        action = self.schedule[position]
        names = tuple(op.name for op in action.ops) if isinstance(action, Stage) else action.move
        return names, tuple(self.graph.sizes[value] for value in action.writes)

    def _fits(self, run: range, cap: int) -> bool:
        if any(self._earliest_starts[at] > run.start for at in run):
            return False
        written = self._bytes(t for at in run for t in self._born[at] if t.last >= run.stop)
        return self._live_before[run.start] + written + self.estimate_workspace(run) <= cap

    def _find_earliest_starts(self) -> list[int]:
        """For each position, the first with which it may share a stage."""
        starts, after_copy, after_loop = [], 0, 0
        latest: dict[
            Op, tuple[int, int]
        ] = {}  # the start of each one's latest piece, and its place
        for position, action in enumerate(self.schedule):
            if isinstance(action, Copy):
                starts.append(position)
                after_copy = position + 1
                continue
            # XLA would undo a recomputation in a stage that still has the value.
            undone = [t.earlier.last + 1 for t in self._born[position] if t.earlier]
            starts.append(max([after_copy, *undone]))
            # Loops are dear to compile, and the pieces of one share an executable only if apart.
            if action.ops[-1].name == "scan":
                starts[-1], after_loop = max(starts[-1], after_loop), position + 1
            # Given two pieces of an operation, XLA would work on them side by side.
            if action.ops[-1].piece:
                op, start = action.ops[-1].piece
                if latest.get(op, (start,))[0] != start:
                    starts[-1] = max(starts[-1], latest[op][1] + 1)
                latest[op] = start, position
        return starts

    def _bytes(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.graph.new_bytes[tensor.value] for tensor in tensors)


def _cut_seconds(schedule: Schedule, costs: Costs) -> list[float]:
    """What it costs to start a stage at each position."""

    def fusible_so_far(seconds: float, action: Action) -> float:
        if isinstance(action, Copy) or action.main.name in _UNFUSED:
            return 0
        return seconds + costs.seconds[action]

    before = accumulate(schedule, fusible_so_far, initial=0.0)
    after = list(accumulate(reversed(schedule), fusible_so_far, initial=0.0))[::-1]
    launch = costs.hardware.launch_seconds
    return [launch + _LOST_FUSION * min(sides) for sides in zip(before, after, strict=True)]
