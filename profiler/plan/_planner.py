"""The planner's pipeline: loops, nodes, evictions, and then a layout.

Evictions, hidden copies, long stages and holes all compete for the same room. So the planner drafts
schedules that evict down to several margins below it, and takes the fastest one that still fits
once its stages are compiled and its blocks are placed.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, product
from typing import Literal, get_args

from ._actions import Action, Schedule, Stage
from ._algorithms import Algorithms, find_algorithms
from ._costs import Costs, Hardware, Meter, memory_profile
from ._evict import Rule, evict_to_fit
from ._graph import Graph
from ._layout import Draft, Layout, edge_bytes
from ._prepare import Prepared, Preparer
from ._primitives import LIBRARY_CALLS
from ._segments import recompute_segments
from ._stages import Cutter

Policy = Literal["auto", "recompute", "offload", "none"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

# Shares of the room. Evictors are compared at the first at which any of them fits.
_MARGINS = (0.08, 0.04, 0.015, 0.0, 0.12, 0.18, 0.26)
_KEPT_STATE_SHARES = (0.9, 0.75, 0.5, 0.25, 0)
_EVICTORS_KEPT = 2
_CLOSE_ENOUGH = 0.85
_LEANEST_WITHIN = 0.01
_CROWDED = 0.5
# Finer pieces have to promise this share of a step's time.
_LEAST_GAIN = 0.01
_MOST_RETRIES = 2
# Past these, the first draft that fits is taken, and evicting one value at a time is too slow.
_MOST_NODES_SEARCHED = 6000
_MOST_VALUES_WEIGHED = 1000

_Evictor = Callable[[Graph, Sequence[Stage], Costs, int], list[Action] | None]


class Planner:
    """Room is what a layout may take beside the graph's given bytes."""

    def __init__(self, graph: Graph, policy: Policy, meter: Meter) -> None:
        self._graph, self._policy, self._meter = graph, policy, meter
        self._preparer = Preparer(graph, meter.hardware)
        self.prepare = self._preparer.prepare

    def lay_out(self, room: int) -> Layout:
        """The fastest layout found that fits, or else the leanest."""
        for prepared in self._worth_trying(room) if room > 0 else ():
            if layout := self._fastest(prepared, room):
                return layout
        prepared, draft, layout = self._leanest
        can_tune = layout.extent <= room and self._meter.hardware.tunes
        return (self._tuned(prepared, draft, room) if can_tune else None) or layout

    def _worth_trying(self, room: int) -> Iterator[Prepared]:
        """Operations stay whole unless one of them takes most of the room, or nothing else fits."""
        whole = self.prepare(room)
        is_crowded = whole.least_room > _CROWDED * room and self._policy == "auto"
        if not is_crowded:
            yield whole
        if self._policy == "none":
            return
        ladder = chain([whole] * is_crowded, self._preparer.finer_and_finer(room))
        best, seconds = None, math.inf
        for prepared in ladder:
            estimate = self._estimate(prepared, room)
            if best and estimate > (1 - _LEAST_GAIN) * seconds:
                yield best
                best = prepared
                break
            if estimate < seconds:
                best, seconds = prepared, estimate
        # The estimate knows no workspaces, so finer pieces may be needed after all.
        yield from islice(filter(None, chain([best], ladder)), _MOST_RETRIES)

    def _estimate(self, prepared: Prepared, room: int) -> float:
        """The time of a step, from shapes alone. Infinite if it doesn't fit."""
        if prepared.least_room > room:
            return math.inf
        graph, nodes, hardware = prepared.graph, prepared.nodes, self._hardware(prepared)
        seconds = {node: hardware.estimate(graph, node) for node in nodes}
        costs, evictors = (
            Costs(hardware, seconds, dict.fromkeys(nodes, 0)),
            self._evictors(prepared),
        )
        for margin in (_MARGINS[0], 0):
            cap = int((room - prepared.kept_bytes) * (1 - margin))
            played = (
                evict(graph, nodes, costs, cap)
                for evict in dict.fromkeys(evictors[:: len(evictors) // 2 or 1])
            )
            if drafts := [Draft.of(graph, evicted, costs, cap) for evicted in played if evicted]:
                return min(draft.seconds for draft in drafts)
        return math.inf

    def _hardware(self, prepared: Prepared) -> Hardware:
        if prepared.graph.streamed or self._lower_tier_bytes():
            return replace(
                self._meter.hardware, link_bytes_per_second=self._meter.link_bytes_per_second()
            )
        return self._meter.hardware

    def _fastest(self, prepared: Prepared, room: int) -> Layout | None:
        if prepared.least_room > room:
            return None
        costs, evictors = self._node_costs(prepared, tuned=True), self._evictors(prepared)
        costs, left = replace(costs, hardware=self._hardware(prepared)), room - prepared.kept_bytes
        algorithms = find_algorithms(prepared.resident, costs, left, self._meter)
        starts = algorithms.starting_points(prepared.nodes)
        for graph in _ways_to_keep_state(
            prepared.graph, starts[-1], algorithms.costs, left, evictors[0]
        ):
            kept = graph.given_bytes - self._graph.given_bytes
            search = partial(_search, graph, starts, room - kept, evictors, self._meter)
            if layout := search(algorithms):
                if layout.offloaded and (closer := _closer(layout, algorithms.costs, self._meter)):
                    layout = search(replace(algorithms, costs=closer)) or layout
                return replace(_marked(layout, prepared), kept_bytes=kept)
        return None

    def _tuned(self, prepared: Prepared, lean: Draft, room: int) -> Layout | None:
        """The leanest schedule with algorithms that were tried out, if those fit."""
        graph, schedule = lean.cutter.graph, lean.cutter.schedule
        costs, room = self._node_costs(prepared, tuned=True), room - prepared.kept_bytes
        algorithms = find_algorithms(graph, costs, room, self._meter)
        leanest = [algorithms.forms[a][-1] if a in algorithms.forms else a for a in schedule]  # type: ignore[index]
        cutter = Cutter(graph, algorithms.fastest_that_fit(graph, leanest, room), algorithms.costs)
        layout = Draft(cutter, lean.runs, algorithms.costs).compiled(room, self._meter, tuned=True)
        return _marked(layout, prepared) if layout.extent <= room else None

    @cached_property
    def _leanest(self) -> tuple[Prepared, Draft, Layout]:
        """Rests on no timing and no budget, so that the same step always gets the same one."""
        whole = self.prepare(0)
        finest = self._policy != "none" and self._preparer.finest()
        found = [self._leanest_of(finest)] if finest else []
        if not found or found[0][2].extent > whole.least_room:
            found.insert(0, self._leanest_of(whole))
        return min(found, key=lambda lean: lean[2].extent)

    def _leanest_of(self, prepared: Prepared) -> tuple[Prepared, Draft, Layout]:
        graph, nodes = prepared.graph, prepared.nodes
        costs, evictors = self._node_costs(prepared, tuned=False), self._evictors(prepared)

        def evicted(room: int) -> Schedule | None:
            return next(
                filter(None, (evict(graph, nodes, costs, room) for evict in evictors)), None
            )

        low = max(edge_bytes(graph, node) + costs.workspaces[node] for node in nodes)
        high = int(memory_profile(graph, nodes, costs.workspaces).max())
        high += graph.bytes_of(graph.streamed)
        leanest, room = None, low
        while high - low > _LEANEST_WITHIN * high:
            if schedule := evicted(room):
                leanest, high = schedule, room
            else:
                low = room + 1
            room = (low + high) // 2
        leanest = leanest or evict_to_fit(graph, nodes, costs, high, Rule(False, 0)) or nodes
        draft = Draft.of(graph, leanest, costs, high)
        return prepared, draft, _marked(draft.compiled(high, self._meter, tuned=False), prepared)

    def _lower_tier_bytes(self) -> int:
        if self._policy not in ("auto", "offload"):
            return 0
        return max(0, self._meter.lower_tier_bytes() - self._graph.bytes_of(self._graph.stored))

    def _evictors(self, prepared: Prepared) -> list[_Evictor]:
        lower_tier_bytes = self._lower_tier_bytes()
        if self._policy in ("offload", "none"):
            return [partial(evict_to_fit, rule=Rule(False, lower_tier_bytes))]
        evictors: list[_Evictor] = [
            partial(evict_to_fit, rule=Rule(True, offloadable, distance_power, dependents_weight))
            for offloadable in dict.fromkeys((lower_tier_bytes, 0))
            for distance_power, dependents_weight in ((1, 1), (0.5, 1), (0.25, 1), (0.5, 3))
        ]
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


def _ways_to_keep_state(
    graph: Graph, nodes: Sequence[Stage], costs: Costs, room: int, evict: _Evictor
) -> list[Graph]:
    """State that stays on the device saves copies, and takes room from all else. Fastest first."""
    whole = [graph.overwrites[new] for new in graph.stored if new not in graph.parts]
    if not whole:
        return [graph]
    reads = Counter(value for node in nodes for value in node.reads)
    state = sorted(whole, key=lambda v: (-reads[v], v))
    seconds, tried = {}, set()
    for share in _KEPT_STATE_SHARES:
        kept, left = set(), room
        for value in state:
            if left - graph.sizes[value] >= (1 - share) * room:
                kept.add(value)
                left -= graph.sizes[value]
        if left not in tried:
            tried.add(left)
            way, cap = replace(graph, streamed=graph.streamed - kept), int(left * (1 - _MARGINS[0]))
            if evicted := evict(way, nodes, costs, cap):
                seconds[way] = Draft.of(way, evicted, costs, cap).seconds
    return sorted(seconds, key=seconds.__getitem__) or [graph]


def _search(
    graph: Graph,
    starts: Sequence[Sequence[Stage]],
    room: int,
    evictors: Sequence[_Evictor],
    meter: Meter,
    algorithms: Algorithms,
) -> Layout | None:
    """`starts` are the nodes, with several choices of algorithms."""
    costs = algorithms.costs

    def draft(nodes: Sequence[Stage], evict: _Evictor, margin: float) -> Draft | None:
        aim = int(room * (1 - margin))
        if not (evicted := evict(graph, nodes, costs, aim)):
            return None
        schedule = algorithms.fastest_that_fit(graph, evicted, aim)
        drafted = Draft.of(graph, schedule, costs, int(room * (1 - margin / 3)))
        tighter = partial(Draft.of, graph, schedule, costs, aim)
        return replace(drafted, tighter=tighter) if margin >= _MARGINS[0] else drafted

    def drafts_from(nodes: Sequence[Stage]) -> Iterator[Draft]:
        rivals, compared = evictors, False
        for margin in _MARGINS:
            found = {evict: drafted for evict in rivals if (drafted := draft(nodes, evict, margin))}
            if found and not compared:
                rivals = sorted(found, key=lambda evict: found[evict].seconds)[:_EVICTORS_KEPT]
                compared = True
            yield from found.values()

    if len(starts[0]) <= _MOST_NODES_SEARCHED:
        return _fastest_that_fits([*chain.from_iterable(map(drafts_from, starts))], room, meter)
    drafts = (
        draft(nodes, evict, margin) for nodes, margin, evict in product(starts, _MARGINS, evictors)
    )
    layouts = (drafted.compiled(room, meter, tuned=True) for drafted in drafts if drafted)
    return next((layout for layout in layouts if layout.placement.extent <= room), None)


def _fastest_that_fits(drafts: list[Draft], room: int, meter: Meter) -> Layout | None:
    while drafts:
        best = min(drafts, key=lambda drafted: drafted.seconds)
        drafts.remove(best)
        if best.is_placed:
            layout = best.compiled(room, meter, tuned=True)
            if layout.placement.extent <= room:
                return layout
        # Compiling is dear, so a draft first has to fit by estimate, and still be the fastest.
        elif placed := best.placed(room):
            drafts.append(placed)
        elif best.tighter:
            drafts.append(best.tighter())
    return None


def _closer(layout: Layout, costs: Costs, meter: Meter) -> Costs | None:
    """Nodes that XLA fuses run faster in a stage than alone, which leaves less time for copies."""
    timed = meter.seconds(layout.graph, list(layout.costs.seconds), tuned=True)
    expected = sum(layout.costs.seconds[stage] for stage in timed)
    if sum(timed.values()) >= _CLOSE_ENOUGH * expected:
        return None
    fused = {node for node in costs.seconds if node.main.name not in (*LIBRARY_CALLS, "scan")}
    share = sum(costs.seconds[node] for node in fused) / sum(costs.seconds.values())
    overall = sum(timed.values()) / expected
    # They account for the difference as far as they can.
    of_fused = max(overall / 2, 1 - (1 - overall) / share) if share else overall
    of_others = (overall - share * of_fused) / (1 - share) if share < 1 else overall
    seconds = {n: s * (of_fused if n in fused else of_others) for n, s in costs.seconds.items()}
    return replace(costs, seconds=seconds)
