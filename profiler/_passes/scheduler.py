"""Schedules one rewritten graph: plans its loops' bodies, estimates it, and tries heuristics."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from .._ir import Candidate, Graph, Group, bodies_of, iterations_of
from .estimate import intermediate_bytes, least_bytes_of
from .heuristics import fastest_schedule, heuristics_for
from .pipeline import Pipeline, with_streamed
from .scans import scan_pairs
from .tilings import rounded_down

_BODY_SHARE = 0.95
"""A body's share of what its loop's operands and outputs leave free. The rest is for values that
outlive the loop."""
_MOST_GAIN_BY_PLANNING = 1.1
_SLOWDOWN_PER_HOLE = 0.4


class Limits(NamedTuple):
    device_bytes: int
    """The graph's given bytes count towards this."""
    host_bytes: int
    """The host memory for values that are offloaded during a run."""
    is_body: bool = False
    packed_bytes: float = math.inf
    """A schedule that stays within this, counting XLA's holes, is preferred."""

    def free_for(self, graph: Graph) -> int:
        return self.device_bytes - graph.given_bytes


def body_limits(body: Graph, free_bytes: float, host_bytes: int) -> Limits:
    return Limits(body.given_bytes + rounded_down(int(free_bytes)), host_bytes, is_body=True)


class Scheduler:
    def __init__(
        self,
        pipeline: Pipeline,
        recomputes: bool,
        plan_body: Callable[[Graph, Limits, bool], Candidate | None],
    ) -> None:
        self._pipeline, self._recomputes, self._plan_body = pipeline, recomputes, plan_body
        self.scan_pairs, self.with_streamed = cache(scan_pairs), cache(with_streamed)

    def unchanged(self, graph: Graph) -> Candidate:
        """The plan that runs each group once, and streams nothing."""
        graph, groups = self._pipeline.fuse(self.with_streamed(graph, frozenset()))
        bodies = {op: list(map(self.unchanged, bodies_of(op))) for op in graph.ops if bodies_of(op)}
        costs = self._pipeline.estimate(graph, groups, bodies).costs
        # With fused attention, it is no longer the program as it was written.
        return Candidate(graph, groups, costs, 0, bodies, is_unchanged=not graph.savings)

    def schedule(
        self, graph: Graph, limits: Limits, to_beat: float, *, thorough: bool
    ) -> Candidate | None:
        """The fastest schedule that fits and takes under `to_beat` seconds, or None."""
        if not self._recomputes and any(saving.recomputed_ops for saving in graph.savings):
            return None
        graph, groups = self._pipeline.fuse(graph)
        free_bytes, has_rival = limits.free_for(graph), to_beat < math.inf
        if any(least_bytes_of(graph, group) > free_bytes for group in groups):
            return None
        loops = [group for group in groups if bodies_of(group.ops[-1])]
        most_seconds = _MOST_GAIN_BY_PLANNING * to_beat
        if loops and has_rival and self._least_seconds(graph, free_bytes) > most_seconds:
            return None
        bodies = {loop.ops[-1]: self._plan_bodies(graph, loop, limits, thorough) for loop in loops}
        algorithms = self._pipeline.estimate(graph, groups, bodies)
        start = Candidate(graph, groups, algorithms.costs, free_bytes, bodies)
        host_bytes = max(0, limits.host_bytes - start.host_bytes - graph.state_bytes_on_host)
        attempts = heuristics_for(
            start, self._recomputes, host_bytes, thorough=thorough, has_rival=has_rival
        )
        packed_bytes = limits.packed_bytes if thorough else math.inf
        return fastest_schedule(start, algorithms, attempts, to_beat, packed_bytes)

    def least_bytes(self, graph: Graph) -> int:
        """A lower bound on the graph's need: the given bytes, and what its largest group reads and
        writes. Scans' residuals don't count, since checkpoints can shed them."""
        graph, groups = self._pipeline.fuse(graph)
        stacks = {value for pair in self.scan_pairs(graph) for value in pair.residuals}
        largest = max((least_bytes_of(graph, group, stacks) for group in groups), default=0)
        return graph.given_bytes + largest

    def slowdown_by_holes(self, graph: Graph, limits: Limits) -> float:
        """A penalty on the time of a graph that streams: large buffers leave holes, which will cost
        it a part of its memory."""
        if not graph.streamed:
            return 1
        graph, groups = self._pipeline.fuse(graph)
        largest = max((graph.new_bytes[v] for group in groups for v in group.writes), default=0)
        return 1 + _SLOWDOWN_PER_HOLE * largest / limits.device_bytes

    def _least_seconds(self, graph: Graph, free_bytes: int) -> float:
        """A quick lower bound on the time, since planning the bodies can take long. A scan inside a
        body must run once more if its residuals can't fit."""
        unchanged = self.unchanged(graph)
        seconds = unchanged.seconds
        for op, (body, *_) in unchanged.bodies.items():
            pairs = self.scan_pairs(body.graph) if op.name == "scan" and not graph.mesh else ()
            again = [pair.forward.op for pair in pairs if pair.residual_bytes > 2 * free_bytes]
            groups = (group for group in body.costs.seconds if group.ops[-1] in again)
            seconds += iterations_of(op) * sum(body.costs.seconds[group] for group in groups)
        return seconds

    def _plan_bodies(
        self, graph: Graph, group: Group, limits: Limits, thorough: bool
    ) -> list[Candidate]:
        """A plan for each body of the group's loop or branch. One that can't fit is unchanged."""
        op, left = group.ops[-1], limits.free_for(graph) - least_bytes_of(graph, group)
        # The loop also stores outputs that nothing reads, such as its last carry.
        most = left - intermediate_bytes(graph, group, self._pipeline.hardware)
        # Slots are numbered within a graph, so the scans of only one level may use them.
        has_slots = any(saving.how == "offload" and saving.size for saving in graph.savings)
        host_bytes = 0 if graph.mesh or has_slots else limits.host_bytes
        share = graph.share_on_device(op)

        def plan(body: Graph, free_bytes: int) -> Candidate | None:
            inner = body_limits(body, _BODY_SHARE * free_bytes / share, host_bytes)
            return self._plan_body(body, inner, thorough) if body.holds_only_arrays else None

        planned = []
        for body in bodies_of(op):
            found = plan(body, left)
            # With less memory, a chunk of a scan would run once more. A smaller chunk is better.
            if found and share * found.peak_bytes > most and not self.scan_pairs(body):
                found = plan(body, most) or found
            planned.append(found or self.unchanged(body))
        return planned
