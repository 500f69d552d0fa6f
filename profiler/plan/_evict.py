"""Decides what to keep, recompute and offload, by playing the step ahead of time.

The rule is that of Dynamic Tensor Rematerialization (Kirisame et al., arXiv 2006.09616): when room
runs out, evict the value that is large, cheap to get back and far from use. Played ahead of time,
it knows each value's next use, can weigh a copy against a recomputation, and can take back the
evictions that later ones made needless. It is greedy, so the planner tries several `Rule`s.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..pool._arena import padded
from ._actions import Action, Copy, Move, Stage
from ._costs import Costs
from ._graph import Graph, Value
from ._pruning import keep_what_fits, last_chances_to_recompute

# A schedule that runs more nodes than this, for each of the step's own, is of no use.
_MOST_RUNS_PER_NODE = 12
# Pieces that read their neighbours draw ever more of them in, and are slow to find that out.
_MOST_REPEATS_PER_PIECE = 2


@dataclass(frozen=True)
class Rule:
    recompute: bool
    lower_tier_bytes: int
    """Zero for no offload."""
    distance_power: float = 1
    dependents_weight: float = 1
    """How much it counts that evicted values would be made from the candidate."""


def evict_to_fit(
    graph: Graph, nodes: Sequence[Stage], costs: Costs, room: int, rule: Rule
) -> list[Action] | None:
    """The nodes, with repeats and with a prefetch just where an offloaded value is needed."""
    try:
        schedule = _Play(graph, nodes, costs, room, rule).run()
    except _NoRoomError:
        return None
    return keep_what_fits(graph, schedule, costs, room)


class _NoRoomError(Exception):
    pass


class _Play:
    def __init__(
        self, graph: Graph, nodes: Sequence[Stage], costs: Costs, room: int, rule: Rule
    ) -> None:
        self.graph, self.nodes, self.costs, self.room, self.rule = graph, nodes, costs, room, rule
        self.results = set(graph.results) - graph.stored
        self.maker = {value: node for node in nodes for value in node.writes}
        # Small values count as always there: the schedule keeps one for as long as it is read.
        self.managed = {
            value for value in self.maker if value not in self.results and not graph.is_small(value)
        }
        self.managed |= graph.streamed | graph.stored
        self.sources = {node: [v for v in node.reads if v in self.managed] for node in nodes}
        self.uses: dict[Value, list[int]] = defaultdict(list)
        self.dependents: dict[Value, list[Value]] = defaultdict(list)
        for position, node in enumerate(nodes):
            for value in node.reads:
                self.uses[value].append(position)
                self.dependents[value] += [v for v in node.writes if v in self.managed]
        self.starts = [0.0, *accumulate(costs.seconds[node] for node in nodes)]
        self.deadlines = last_chances_to_recompute(graph, nodes) if rule.recompute else {}

        self.schedule: list[Action] = []
        self.now = 0
        self.repeats_left = _MOST_REPEATS_PER_PIECE * len(nodes) if graph.is_split else math.inf
        self.live = 0
        self.clock = 0.0
        self.lane_free_at = 0.0
        self.resident: dict[Value, float] = {}  # with the time at which each was made
        self.made: set[Value] = set()
        self.offloaded = set(graph.streamed)
        self.offloaded_bytes = 0
        self.locks: Counter[Value] = Counter()

    def run(self) -> list[Action]:
        for position, node in enumerate(self.nodes):
            self.now = position
            self._run_with_sources(node)
            for value in node.reads + node.writes:
                is_done = not self.uses[value] or self.uses[value][-1] == self.now
                if is_done and value not in self.managed and value not in self.results:
                    self.live -= self.graph.new_bytes[value]
        return self.schedule

    def _run_with_sources(self, goal: Stage) -> None:
        stack: list[tuple[Stage, list[Value]]] = [(goal, [])]
        while stack:
            node, locked = stack[-1]
            missing = [value for value in self.sources[node] if value not in self.resident]
            # The longest way back goes first, while no other source has to be held.
            value = max(missing, key=self._cost_to_remake, default=None)
            if value is None or value in self.offloaded:
                fresh = [v for v in self.sources[node] if v in self.resident and v not in locked]
                locked += fresh
                self.locks.update(fresh)
            if value is None:
                self._perform(node, again=node is not goal)
                self.locks.subtract(locked)
                stack.pop()
                if stack:
                    made = [v for v in self.sources[stack[-1][0]] if v in node.writes]
                    stack[-1][1].extend(made)
                    self.locks.update(made)
            elif value in self.offloaded:
                self._perform(Copy(Move.PREFETCH, value), again=True)
            else:
                stack.append((self.maker[value], []))

    def _perform(self, action: Action, *, again: bool) -> None:
        self.repeats_left -= again and isinstance(action, Stage)
        if len(self.schedule) > _MOST_RUNS_PER_NODE * len(self.nodes) or self.repeats_left < 0:
            raise _NoRoomError
        sizes = self.graph.new_bytes
        workspace = self.costs.workspaces[action] if isinstance(action, Stage) else 0
        self._make_room(workspace + sum(sizes[value] for value in action.writes))
        self.schedule.append(action)
        self.clock += self.costs.seconds[action] if isinstance(action, Stage) else 0
        for value in action.writes:
            if value in self.managed:
                self.live += sizes[value] * (value not in self.resident)
                self.resident[value] = self.clock
                self.made.add(value)
            elif not again:
                self.live += sizes[value]
            if value in self.graph.stored and not again:
                self._offload(value)

    def _make_room(self, size: int) -> None:
        while self.live + size > self.room:
            victims = [value for value in self.resident if self._is_dead(value)]
            for victim in victims or [self._cheapest_to_lose()]:
                if self.live + size > self.room:
                    del self.resident[victim]
                    self.live -= self.graph.sizes[victim]

    def _is_dead(self, value: Value) -> bool:
        uses = self.uses[value]
        is_past = (not uses or uses[-1] < self.now) and not self.locks[value]
        return is_past and self._demand(value)[0] is None

    def _cheapest_to_lose(self) -> Value:
        """Offloads it, if that is the cheaper way."""
        best, victim, offload = math.inf, None, False
        for value in self.resident:
            if self.locks[value]:
                continue
            next_use, dependents_cost, last_need = self._demand(value)
            assert next_use is not None
            distance = self.starts[next_use] - self.starts[self.now]
            gain = self.graph.sizes[value] * (distance + 1e-6) ** self.rule.distance_power
            if (cost := self._cost_to_offload(value)) < best * gain:
                best, victim, offload = cost / gain, value, True
            if last_need <= self.deadlines.get(value, -1) and value not in self.offloaded:
                cost = self.rule.dependents_weight * dependents_cost
                if not self._is_remade_by(value, next_use):
                    cost += self._cost_to_remake(value, best * gain - cost)
                if cost < best * gain:
                    best, victim, offload = cost / gain, value, False
        if victim is None:
            raise _NoRoomError
        if offload and victim not in self.offloaded:
            self._offload(victim)
            self.offloaded_bytes += padded(self.graph.sizes[victim])
        return victim

    def _offload(self, value: Value) -> None:
        self.lane_free_at = self._copied_at(value)
        self.offloaded.add(value)

    def _is_remade_by(self, value: Value, position: int) -> bool:
        """Whether its node has to run again by then anyway, for another of its outputs."""
        return any(
            self._was_dropped(other) and self.now <= max(self.uses[other], default=-1) <= position
            for other in self.maker[value].writes
            if other != value
        )

    def _demand(self, value: Value) -> tuple[int | None, float, int]:
        """When the value is next needed, what the dropped values that come from it cost to make,
        and when it is last needed. Making those counts as a need."""
        first, last, makers = len(self.nodes), -1, set[Stage]()
        seen, stack = {value}, [value]
        while stack:
            current = stack.pop()
            uses = self.uses[current]
            if uses and uses[-1] >= self.now:
                first, last = min(first, uses[bisect_left(uses, self.now)]), max(last, uses[-1])
                if current != value:
                    makers.add(self.maker[current])
            for dependent in self.dependents[current]:
                if dependent not in seen and self._was_dropped(dependent):
                    seen.add(dependent)
                    stack.append(dependent)
        cost = math.fsum(map(self.costs.seconds.__getitem__, makers))
        return (None if last < 0 else first), cost, last

    def _was_dropped(self, value: Value) -> bool:
        return value in self.made and value not in self.resident and value not in self.offloaded

    def _cost_to_remake(self, value: Value, enough: float = math.inf) -> float:
        cost, seen, stack = 0.0, {value}, [value]
        while stack and cost < enough:
            current = stack.pop()
            if current in self.offloaded:
                cost += self._copy_seconds(current)
                continue
            cost += self.costs.seconds[self.maker[current]]
            for source in self.sources[self.maker[current]]:
                if source not in seen and source not in self.resident:
                    seen.add(source)
                    stack.append(source)
        return cost

    def _cost_to_offload(self, value: Value) -> float:
        hardware, seconds = self.costs.hardware, self._copy_seconds(value)
        if value in self.offloaded:
            return seconds
        if self.offloaded_bytes + padded(self.graph.sizes[value]) > self.rule.lower_tier_bytes:
            return math.inf
        if not self.graph.can_offload(value):
            return math.inf
        # The way back is taken to hide as well as the way down does.
        exposed = min(seconds, max(0, self._copied_at(value) - self.clock))
        return 2 * (exposed + hardware.copy_drag * seconds + 2 * hardware.launch_seconds)

    def _copy_seconds(self, value: Value) -> float:
        return self.costs.hardware.link_seconds(self.graph, value)

    def _copied_at(self, value: Value) -> float:
        return max(self.lane_free_at, self.resident[value]) + self._copy_seconds(value)
