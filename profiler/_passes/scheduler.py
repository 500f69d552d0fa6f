"""Schedules one graph as it is written: plans its bodies, estimates it, and runs the heuristics."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from .._ir import Candidate, Graph, Group, Hardware, Value, bodies_of, iterations_of
from .estimate import estimate_costs, own_bytes, stored_in_passing
from .fuse import fusion_groups
from .heuristics import fastest_schedule, heuristics_for
from .order import order_for_memory
from .scans import scan_pairs
from .tilings import rounded_down
from .workspace import Kernels, with_algorithms

_BODY_SHARE = 0.95
"""Of what a loop's own operands and outputs leave. The rest is for values that outlive it."""
_MOST_GAIN_BY_PLANNING = 1.1
_SLOWDOWN_PER_HOLE = 0.4


class Limits(NamedTuple):
    device_bytes: int
    """With the graph's given bytes."""
    host_bytes: int
    """For what is offloaded during a run."""
    is_body: bool = False
    packed_bytes: float = math.inf
    """With the holes. Among the heuristics, one whose schedule keeps to this is preferred."""

    def free_for(self, graph: Graph) -> int:
        return self.device_bytes - graph.given_bytes


def body_limits(body: Graph, free_bytes: float, host_bytes: int) -> Limits:
    return Limits(body.given_bytes + rounded_down(int(free_bytes)), host_bytes, is_body=True)


class Scheduler:
    def __init__(
        self,
        hardware: Hardware,
        recomputes: bool,
        plan_body: Callable[[Graph, Limits, bool], Candidate | None],
    ) -> None:
        self.kernels: Kernels = {}
        self._hardware, self._recomputes, self._plan_body = hardware, recomputes, plan_body
        self.pairs, self.streaming = cache(scan_pairs), cache(_streaming)
        self._groups = cache(_groups)

    def unchanged(self, graph: Graph) -> Candidate:
        """With nothing streamed."""
        graph, groups = self._groups(self.streaming(graph, frozenset()))
        bodies = {op: list(map(self.unchanged, own)) for op in graph.ops if (own := bodies_of(op))}
        costs = estimate_costs(graph, groups, self._hardware, bodies)
        costs = with_algorithms(graph, costs, self.kernels).costs
        # With fused attention, it is no longer the program as it was written.
        return Candidate(graph, groups, costs, 0, bodies, is_unchanged=not graph.savings)

    def schedule(
        self, graph: Graph, limits: Limits, to_beat: float, *, thorough: bool
    ) -> Candidate | None:
        """Plans the bodies, and then keeps, recomputes or offloads each of the graph's values."""
        if not self._recomputes and any(saving.recomputed_ops for saving in graph.savings):
            return None
        graph, groups = self._groups(graph)
        free_bytes, has_rival = limits.free_for(graph), to_beat < math.inf
        if any(own_bytes(graph, group) > free_bytes for group in groups):
            return None
        loops = [group for group in groups if bodies_of(group.ops[-1])]
        most_seconds = _MOST_GAIN_BY_PLANNING * to_beat
        if loops and has_rival and self._least_seconds(graph, free_bytes) > most_seconds:
            return None
        bodies = {own.ops[-1]: self._plan_bodies(graph, own, limits, thorough) for own in loops}
        costs = estimate_costs(graph, groups, self._hardware, bodies)
        algorithms = with_algorithms(graph, costs, self.kernels)
        start = Candidate(graph, groups, algorithms.costs, free_bytes, bodies)
        host_bytes = max(0, limits.host_bytes - start.host_bytes - graph.state_bytes_on_host)
        tries = heuristics_for(
            start, self._recomputes, host_bytes, thorough=thorough, has_rival=has_rival
        )
        packed_bytes = limits.packed_bytes if thorough else math.inf
        return fastest_schedule(start, algorithms, tries, to_beat, packed_bytes)

    def least_bytes(self, graph: Graph) -> int:
        """With what the largest group reads and writes, apart from stacks that scans can shed."""
        graph, groups = self._groups(graph)
        stacks = {value for pair in self.pairs(graph) for value in pair.residuals}
        return graph.given_bytes + max((own_bytes(graph, own, stacks) for own in groups), default=0)

    def slowdown_by_holes(self, graph: Graph, limits: Limits) -> float:
        """Large buffers leave holes, which will cost a plan with streams a part of its memory."""
        if not graph.streamed:
            return 1
        graph, groups = self._groups(graph)
        largest = max((graph.new_bytes[v] for group in groups for v in group.writes), default=0)
        return 1 + _SLOWDOWN_PER_HOLE * largest / limits.device_bytes

    def _least_seconds(self, graph: Graph, free_bytes: int) -> float:
        """Without planning the bodies, which can take long. A scan in one runs once more if its
        residuals can't fit."""
        unchanged = self.unchanged(graph)
        seconds = unchanged.seconds
        for op, (body, *_) in unchanged.bodies.items():
            pairs = self.pairs(body.graph) if op.name == "scan" and not graph.mesh else ()
            again = [pair.forward.op for pair in pairs if pair.residual_bytes > 2 * free_bytes]
            groups = (group for group in body.costs.seconds if group.ops[-1] in again)
            seconds += iterations_of(op) * sum(body.costs.seconds[group] for group in groups)
        return seconds

    def _plan_bodies(
        self, graph: Graph, group: Group, limits: Limits, thorough: bool
    ) -> list[Candidate]:
        """One that can't fit stays as it is."""
        op, left = group.ops[-1], limits.free_for(graph) - own_bytes(graph, group)
        # Such as a carry that nothing reads afterwards.
        most = left - stored_in_passing(graph, group, self._hardware)
        # Slots are numbered within a graph, so the scans of only one level may use them.
        has_slots = any(saving.how == "offload" and saving.size for saving in graph.savings)
        host_bytes, share = (
            0 if graph.mesh or has_slots else limits.host_bytes,
            graph.share_on_device(op),
        )

        def plan(body: Graph, free_bytes: int) -> Candidate | None:
            own = body_limits(body, _BODY_SHARE * free_bytes / share, host_bytes)
            return self._plan_body(body, own, thorough) if body.holds_only_arrays else None

        planned = []
        for body in bodies_of(op):
            found = plan(body, left)
            # A chunk of a scan would run once more for that. A smaller chunk is the better mend.
            if found and share * found.peak_bytes > most and not self.pairs(body):
                found = plan(body, most) or found
            planned.append(found or self.unchanged(body))
        return planned


def _streaming(graph: Graph, streamed: frozenset[Value]) -> Graph:
    return graph if streamed == graph.streamed else replace(graph, streamed=streamed)


def _groups(graph: Graph) -> tuple[Graph, list[Group]]:
    """They are the same whatever is streamed."""
    resident, groups = fusion_groups(_streaming(graph, frozenset()))
    return _streaming(resident, graph.streamed), order_for_memory(resident, groups)
