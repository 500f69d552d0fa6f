"""The planner's pipeline: loops, pieces, nodes, evictions, and then a layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

from .._ir import Costs, Graph, Hardware, Meter, Schedule, edge_bytes, memory_profile
from .._passes import Heuristic, Policy, evict_to_fit, find_algorithms
from ._layout import Draft, Layout
from ._prepare import Prepared, Preparer
from ._search import MARGINS, Evictor, closer_costs, search, ways_to_keep_state
from ._segments import recompute_segments
from ._stages import Cutter

_WEIGHTS = ((1, 1), (0.5, 1), (0.25, 1), (0.5, 3))
_LEANEST_WITHIN, _LEANEST_OF_PIECES_WITHIN = 0.01, 0.08
# A node that takes this share of the room forces out so much else that splitting may be faster.
_CROWDED = 0.5
# Finer pieces have to promise this share of a step's time.
_LEAST_GAIN = 0.01
_MOST_TRIES = 3
# Past this, evicting one value at a time is too slow.
_MOST_VALUES_WEIGHED = 1000
# Past this many nodes, a split step isn't worth the time to compare all the evictors on it.
_MOST_PIECES_COMPARED = 1200


class _Leanest(NamedTuple):
    prepared: Prepared
    draft: Draft
    layout: Layout


class Planner:
    """Room is what a layout may take beside the graph's given bytes."""

    def __init__(
        self, graph: Graph, policy: Policy, meter: Meter, *, keeps_state: bool = True
    ) -> None:
        """With `keeps_state`, state that could be streamed may stay on the device instead."""
        self._graph, self._policy, self._meter = graph, policy, meter
        self._keeps_state = keeps_state
        self._preparer = Preparer(graph, meter.hardware)
        self.prepare = self._preparer.prepare

    def lay_out(self, room: int) -> Layout:
        """The fastest layout found that fits, or else the leanest."""
        if room > 0:
            hardware = self._measured_hardware()
            for prepared in self._worth_trying(room, hardware):
                if layout := self._fastest(prepared, room, hardware):
                    return layout
        leanest = self._leanest
        can_tune = leanest.layout.extent <= room and self._meter.hardware.tunes
        return (self._tuned(leanest, room) if can_tune else None) or leanest.layout

    def _worth_trying(self, room: int, hardware: Hardware) -> Iterator[Prepared]:
        """Operations stay whole unless one of them takes most of the room, or nothing else fits."""
        whole = self.prepare(room)
        is_crowded = whole.least_room > _CROWDED * room and self._policy == "auto"
        if not is_crowded:
            yield whole
        if self._policy == "none":
            return
        estimate = partial(self._estimate, room=room, hardware=hardware)
        ladder: Iterator[Prepared] = (
            p for p in self._preparer.finer_and_finer(room) if p.least_room <= room
        )
        best, seconds = None, math.inf
        for prepared in ladder:
            if (own := estimate(prepared)) < (1 - _LEAST_GAIN) * seconds:
                best, seconds = prepared, own
            elif best:
                ladder = chain([prepared], ladder)
                break
        is_whole_first = is_crowded and (1 - _LEAST_GAIN) * estimate(whole) <= seconds
        if is_whole_first:
            yield whole
        # The estimate knows no workspaces, so finer pieces may be needed after all.
        yield from islice(chain([best], ladder), _MOST_TRIES) if best else ()
        if is_crowded and not is_whole_first:
            yield whole

    def _estimate(self, prepared: Prepared, room: int, hardware: Hardware) -> float:
        """The time of a step, from shapes alone. Infinite if it doesn't fit."""
        if prepared.least_room > room:
            return math.inf
        graph, nodes = prepared.graph, prepared.nodes
        seconds = {node: hardware.estimate(graph, node) for node in nodes}
        costs = Costs(hardware, seconds, dict.fromkeys(nodes, 0))
        for margin in (MARGINS[0], 0):
            cap = int((room - prepared.kept_bytes) * (1 - margin))
            played = (
                evict(graph, nodes, costs, cap) for evict in self._evictors(prepared, few=True)
            )
            if drafts := [Draft.of(graph, evicted, costs, cap) for evicted in played if evicted]:
                return min(draft.seconds for draft in drafts)
        return math.inf

    def _measured_hardware(self) -> Hardware:
        meter = self._meter
        if self._graph.streamed or self._lower_tier_bytes():
            return replace(meter.hardware, link_bytes_per_second=meter.link_bytes_per_second())
        return meter.hardware

    def _fastest(self, prepared: Prepared, room: int, hardware: Hardware) -> Layout | None:
        if prepared.least_room > room:
            return None
        is_long = bool(prepared.piece_bytes) and len(prepared.nodes) > _MOST_PIECES_COMPARED
        costs = replace(self._node_costs(prepared, tuned=True), hardware=hardware)
        evictors, left = self._evictors(prepared, few=is_long), room - prepared.kept_bytes
        algorithms = find_algorithms(prepared.resident, costs, left, self._meter)
        starts = algorithms.starting_points(prepared.nodes)
        graphs = [prepared.graph]
        if self._keeps_state:
            graphs = ways_to_keep_state(graphs[0], starts[-1], algorithms.costs, left, evictors[0])
        for graph in graphs:
            kept = graph.given_bytes - self._graph.given_bytes
            look = partial(search, graph, starts, room - kept, evictors, self._meter)
            if layout := look(algorithms):
                if layout.offloaded and (
                    closer := closer_costs(layout, algorithms.costs, self._meter)
                ):
                    layout = look(replace(algorithms, costs=closer)) or layout
                return replace(_marked(layout, prepared), kept_bytes=kept)
        return None

    def _tuned(self, lean: _Leanest, room: int) -> Layout | None:
        """The leanest schedule with algorithms that were tried out, if those fit."""
        prepared, graph, schedule = lean.prepared, lean.prepared.graph, lean.draft.cutter.schedule
        costs, room = self._node_costs(prepared, tuned=True), room - prepared.kept_bytes
        algorithms = find_algorithms(graph, costs, room, self._meter)
        leanest = [algorithms.forms[a][-1] if a in algorithms.forms else a for a in schedule]  # type: ignore[index]
        cutter = Cutter(graph, algorithms.fastest_that_fit(graph, leanest, room), algorithms.costs)
        layout = Draft(cutter, lean.draft.runs, algorithms.costs).compiled(
            room, self._meter, tuned=True
        )
        return _marked(layout, prepared) if layout.extent <= room else None

    @cached_property
    def _leanest(self) -> _Leanest:
        """Rests on no timing and no budget, so that the same step always gets the same one."""
        whole = self.prepare(0)
        finest = self._policy != "none" and self._preparer.finest()
        found = [self._leanest_of(finest)] if finest else []
        if not found or found[0].layout.extent > whole.least_room:
            found.insert(0, self._leanest_of(whole))
        return min(found, key=lambda lean: lean.layout.extent)

    def _leanest_of(self, prepared: Prepared) -> _Leanest:
        graph, nodes = prepared.graph, prepared.nodes
        costs = self._node_costs(prepared, tuned=False)
        evictors = self._evictors(prepared, few=bool(prepared.piece_bytes))

        def evicted(room: int) -> Schedule | None:
            return next(
                filter(None, (evict(graph, nodes, costs, room) for evict in evictors)), None
            )

        low = max(edge_bytes(graph, node) + costs.workspaces[node] for node in nodes)
        high = int(memory_profile(graph, nodes, costs.workspaces).max())
        high += graph.bytes_of(graph.streamed)
        leanest, room = None, low
        within = _LEANEST_OF_PIECES_WITHIN if prepared.piece_bytes else _LEANEST_WITHIN
        while high - low > within * high:
            if schedule := evicted(room):
                leanest, high = schedule, room
            else:
                low = room + 1
            room = (low + high) // 2
        leanest = leanest or evict_to_fit(graph, nodes, costs, high, Heuristic(False, 0)) or nodes
        draft = Draft.of(graph, leanest, costs, high)
        layout = draft.compiled(high, self._meter, tuned=False)
        return _Leanest(prepared, draft, _marked(layout, prepared))

    def _lower_tier_bytes(self) -> int:
        if self._policy not in ("auto", "offload"):
            return 0
        return max(0, self._meter.lower_tier_bytes() - self._graph.bytes_of(self._graph.stored))

    def _evictors(self, prepared: Prepared, *, few: bool = False) -> list[Evictor]:
        lower_tier_bytes = self._lower_tier_bytes()
        if self._policy in ("offload", "none"):
            return [partial(evict_to_fit, heuristic=Heuristic(False, lower_tier_bytes))]
        evictors: list[Evictor] = [
            partial(
                evict_to_fit,
                heuristic=Heuristic(True, offloadable, distance_power, dependents_weight),
            )
            for offloadable in dict.fromkeys((lower_tier_bytes, 0))
            for distance_power, dependents_weight in _WEIGHTS
        ]
        evictors = evictors[:1] if few else evictors
        if prepared.graph.streamed or prepared.graph.stored:
            return evictors
        is_deep = prepared.unmanaged_peak[1] > _MOST_VALUES_WEIGHED
        return [recompute_segments] if is_deep else [*evictors, recompute_segments]

    def _node_costs(self, prepared: Prepared, *, tuned: bool) -> Costs:
        graph, nodes, meter = prepared.resident, prepared.nodes, self._meter
        large = [node for node in nodes if not all(map(graph.is_small, node.reads + node.writes))]
        workspaces = dict.fromkeys(nodes, 0) | meter.workspaces(graph, large, tuned=tuned)
        seconds = {node: meter.hardware.estimate(graph, node) for node in nodes}
        if tuned:
            # A clock would show little but the launch of the others.
            slow = [node for node in large if seconds[node] > 2 * meter.hardware.launch_seconds]
            seconds |= meter.device_seconds(graph, slow)
        return Costs(meter.hardware, seconds, workspaces)


def _marked(layout: Layout, prepared: Prepared) -> Layout:
    names = ("opened_for", "piece_bytes", "kept_bytes")
    return replace(layout, **{name: getattr(prepared, name) for name in names})
