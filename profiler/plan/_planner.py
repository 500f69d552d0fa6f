"""The planner's pipeline: nodes, evictions, copies, stages, placement.

Evictions, hidden copies, long stages and holes all compete for the same room. So the planner drafts
schedules that evict down to several margins below it, and takes the fastest one that still fits
once its stages are compiled and its blocks are placed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from ._actions import Action, Copy, Move, Schedule, Stage
from ._copies import overlap_copies
from ._costs import Costs, Meter, duration, memory_profile
from ._evict import Rule, evict_to_fit
from ._graph import Graph, Value
from ._nodes import group_into_nodes
from ._order import order_for_memory
from ._placement import Placement, place
from ._stages import Cutter

Policy = Literal["auto", "recompute", "offload", "none"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

# Shares of the room. Rules are compared at the first at which any of them fits.
_MARGINS = (0.08, 0.04, 0.015, 0.0, 0.12, 0.18, 0.26)
_RULES_KEPT = 2
_CLOSE_ENOUGH = 0.85
_MOST_SPLITTING_ROUNDS = 8
_LEANEST_WITHIN = 0.01


@dataclass(frozen=True, eq=False)
class Layout:
    """All that it takes to run a step in stages."""

    graph: Graph
    schedule: Schedule
    costs: Costs
    """Of the stages. Their times are the sums of their nodes'."""
    placement: Placement
    tuned: bool
    """Whether XLA may try out algorithms, which makes workspaces differ from run to run."""
    recomputed_ops: int
    largest_node: tuple[Stage, int]
    """With the bytes that it holds beside the given ones."""

    @property
    def offloaded(self) -> list[Value]:
        return [a.value for a in self.schedule if isinstance(a, Copy) and a.move is Move.OFFLOAD]

    @property
    def offloaded_bytes(self) -> int:
        return sum(self.graph.sizes[value] for value in self.offloaded)


@dataclass(frozen=True)
class _Draft:
    cutter: Cutter
    runs: list[range]
    costs: Costs
    is_placed: bool = False
    """Whether its blocks fit by the estimated workspaces."""

    @cached_property
    def seconds(self) -> float:
        played = duration(self.cutter.graph, self.cutter.schedule, self.costs)
        return played + self.cutter.seconds_lost(self.runs)


def lay_out(graph: Graph, room: int, policy: Policy, meter: Meter) -> Layout:
    """The fastest layout found that takes `room` beside the given bytes, or else the leanest."""
    graph, nodes = group_into_nodes(graph)
    nodes = order_for_memory(graph, nodes)
    lower_tier_bytes = meter.lower_tier_bytes() if policy in ("auto", "offload") else 0
    rule = Rule(policy in ("auto", "recompute"), lower_tier_bytes)
    is_hopeless = any(_edge_bytes(graph, node) > room for node in nodes)
    fastest = None if is_hopeless else _fastest(graph, nodes, room, rule, meter)
    return fastest or _leanest(graph, nodes, rule, meter)


def _fastest(
    graph: Graph, nodes: Sequence[Stage], room: int, rule: Rule, meter: Meter
) -> Layout | None:
    costs = _node_costs(graph, nodes, meter, tuned=True)
    if rule.lower_tier_bytes:
        link = meter.link_bytes_per_second()
        costs = replace(costs, hardware=replace(costs.hardware, link_bytes_per_second=link))
    layout = _search(graph, nodes, costs, room, rule, meter)
    if not layout or not layout.offloaded:
        return layout

    # Nodes run faster fused in a stage than alone, which leaves less time to hide copies in.
    timed = meter.seconds(graph, list(layout.costs.seconds), tuned=True)
    expected = sum(layout.costs.seconds[stage] for stage in timed)
    if sum(timed.values()) >= _CLOSE_ENOUGH * expected:
        return layout
    scale = sum(timed.values()) / expected
    costs = replace(costs, seconds={node: scale * alone for node, alone in costs.seconds.items()})
    return _search(graph, nodes, costs, room, rule, meter) or layout


def _search(
    graph: Graph, nodes: Sequence[Stage], costs: Costs, room: int, rule: Rule, meter: Meter
) -> Layout | None:
    def draft(rule: Rule, margin: float) -> _Draft | None:
        evicted = evict_to_fit(graph, nodes, costs, int(room * (1 - margin)), rule)
        cap = int(room * (1 - margin / 3))
        return None if evicted is None else _draft(graph, evicted, costs, cap)

    drafts: list[_Draft] = []
    rules = _variants(rule)
    for margin in _MARGINS:
        found = {rule: drafted for rule in rules if (drafted := draft(rule, margin))}
        if found and not drafts:
            rules = sorted(found, key=lambda rule: found[rule].seconds)[:_RULES_KEPT]
        drafts += found.values()

    while drafts:
        best = min(drafts, key=lambda drafted: drafted.seconds)
        drafts.remove(best)
        if best.is_placed:
            layout = _compiled(best, room, meter, tuned=True)
            if layout.placement.extent <= room:
                return layout
        else:
            # Compiling is dear, so a draft first has to fit by estimate, and still be the fastest.
            runs, placement = _split_to_fit(best.cutter, best.runs, room, _estimated)
            if placement.extent <= room:
                drafts.append(replace(best, runs=runs, is_placed=True))
    return None


def _leanest(graph: Graph, nodes: Sequence[Stage], rule: Rule, meter: Meter) -> Layout:
    """Rests on no timing and no budget, so that the same step always gets the same one."""
    costs = _node_costs(graph, nodes, meter, tuned=False)
    leanest: Schedule = nodes
    low = max(_edge_bytes(graph, node) + costs.workspaces[node] for node in nodes)
    high = int(memory_profile(graph, nodes, costs.workspaces).max())
    room = low
    while high - low > _LEANEST_WITHIN * high:
        tries = (evict_to_fit(graph, nodes, costs, room, variant) for variant in _variants(rule))
        if evicted := next(filter(None, tries), None):
            leanest, high = evicted, room
        else:
            low = room + 1
        room = (low + high) // 2
    return _compiled(_draft(graph, leanest, costs, high), high, meter, tuned=False)


def _variants(rule: Rule) -> list[Rule]:
    if not rule.recompute:
        return [rule]
    return [
        Rule(True, lower_tier_bytes, distance_power, dependents_weight)
        for lower_tier_bytes in dict.fromkeys((rule.lower_tier_bytes, 0))
        for distance_power, dependents_weight in ((1, 1), (0.5, 1), (0.25, 1), (0.5, 3))
    ]


def _node_costs(graph: Graph, nodes: Sequence[Stage], meter: Meter, *, tuned: bool) -> Costs:
    hardware = meter.hardware
    large = [node for node in nodes if not all(map(graph.is_small, node.reads + node.writes))]
    workspaces = dict.fromkeys(nodes, 0) | meter.workspaces(graph, large, tuned=tuned)
    seconds = {node: hardware.estimate(graph, node) for node in nodes}
    if tuned:
        # A clock would show little but the launch of the others.
        slow = [node for node in large if seconds[node] > 2 * hardware.launch_seconds]
        seconds |= meter.seconds(graph, slow, tuned=tuned)
    return Costs(hardware, seconds, workspaces)


def _edge_bytes(graph: Graph, node: Stage) -> int:
    return sum(graph.new_bytes[value] for value in node.reads + node.writes)


def _draft(graph: Graph, evicted: Schedule, costs: Costs, cap: int) -> _Draft:
    schedule = overlap_copies(graph, evicted, costs, cap)
    cutter = Cutter(graph, schedule, costs)
    return _Draft(cutter, cutter.cut(range(len(schedule)), cap), costs)


_Workspaces = Callable[[Cutter, Mapping[Stage, range]], Mapping[Stage, int]]


def _estimated(cutter: Cutter, stages: Mapping[Stage, range]) -> Mapping[Stage, int]:
    return {stage: cutter.estimate_workspace(run) for stage, run in stages.items()}


def _split_to_fit(
    cutter: Cutter, runs: list[range], room: int, measure: _Workspaces
) -> tuple[list[range], Placement]:
    """Splits the stages that hold the most until the blocks fit. Returns the closest it came."""
    tried = []
    cap = room
    for _ in range(_MOST_SPLITTING_ROUNDS):
        schedule = [cutter.merge(run) for run in runs]
        workspaces = measure(cutter, _stages(cutter, runs))
        placement = place(cutter.graph, schedule, workspaces, room)
        tried.append((runs, placement))
        if placement.extent <= room:
            break
        profile = memory_profile(cutter.graph, schedule, workspaces).tolist()
        if max(profile) <= cap:
            cap = max(profile) - min(placement.extent - room, room // 16)
        split = []
        for run, action, held in zip(runs, schedule, profile, strict=True):
            if isinstance(action, Stage) and len(run) > 1 and held > cap:
                underestimate = max(0, workspaces[action] - cutter.estimate_workspace(run))
                # Shaving a node off would leave whatever the estimate misses in place.
                longest = 2 * len(run) // 3 if underestimate else len(run) - 1
                split += cutter.cut(run, cap - underestimate // 2, longest)
            else:
                split.append(run)
        if split == runs:
            break
        runs = split
    return min(tried, key=lambda pair: pair[1].extent)


def _stages(cutter: Cutter, runs: Sequence[range]) -> dict[Stage, range]:
    return {stage: run for run in runs if isinstance(stage := cutter.merge(run), Stage)}


def _compiled(drafted: _Draft, room: int, meter: Meter, *, tuned: bool) -> Layout:
    cutter, costs = drafted.cutter, drafted.costs

    def measure(_: Cutter, stages: Mapping[Stage, range]) -> Mapping[Stage, int]:
        return meter.workspaces(cutter.graph, list(stages), tuned=tuned)

    def nodes_in(actions: Sequence[Action]) -> list[Stage]:
        return [action for action in actions if isinstance(action, Stage)]

    runs, placement = _split_to_fit(cutter, drafted.runs, room, measure)
    graph, stages, nodes = cutter.graph, _stages(cutter, runs), nodes_in(cutter.schedule)
    seconds = {
        stage: sum(costs.seconds[node] for node in nodes_in(cutter.schedule[run.start : run.stop]))
        for stage, run in stages.items()
    }
    held = {node: _edge_bytes(graph, node) + costs.workspaces[node] for node in nodes}
    return Layout(
        graph,
        [cutter.merge(run) for run in runs],
        Costs(costs.hardware, seconds, measure(cutter, stages)),
        placement,
        tuned,
        recomputed_ops=sum(len(node.ops) for node in nodes) - sum(len(node.ops) for node in held),
        largest_node=max(held.items(), key=lambda item: item[1]),
    )
