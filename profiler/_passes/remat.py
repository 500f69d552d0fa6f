"""Dynamic Tensor Rematerialization (Kirisame et al., arXiv 2006.09616), simulated ahead of time.

It decides what to keep, recompute and offload: when memory runs out, evict the value that is large,
cheap to get back and far from use. A simulation knows each value's next use, can weigh a copy
against a recomputation, and can undo the evictions that later ones made needless. The rule is
greedy, so the planner tries several `Heuristic`s.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import accumulate
from operator import itemgetter

from .._ir import Action, Copy, Costs, Graph, Group, Move, Value
from ..pool._bindings import padded
from .host_blocks import HostBlocks
from .prune import keep_what_fits, last_chances_to_recompute

# A schedule that runs more groups than this, for each of the step's own, is of no use.
_MOST_RUNS_PER_GROUP = 12
# Recomputing a tile needs its halo, and so its neighbours, and theirs. The search gives up early.
_MOST_REPEATS_PER_TILE = 2
# Undoing needless evictions seldom speeds a schedule up by more than this factor.
_PRUNED = 1.1
_VISITS_PER_GROUP = 200
_SHORTLIST_PER_EVICTION = 3
# Each time that a simulation offloads too much, the next weighs copies so many times higher.
_COSTLIER = 4
# Shares of the host's memory: from which blocks are freed, and which counts as too much.
_WATCHED_SHARE, _NEARLY_FULL = 0.3, 0.9
_MODEST_HOST_BYTES = 8 << 30


@dataclass(frozen=True)
class Heuristic:
    recompute: bool
    host_bytes: int
    """The host memory that it may offload to."""
    distance_power: float = 1
    dependents_weight: float = 1
    """The weight of the cost of dropped values that would be recomputed from the one to evict."""
    offload_weight: float = 1
    """The weight of a copy's cost. Where memory is short, copies overlap less than estimated."""
    evictions_per_ranking: int = 1
    """Between two rankings of all values, only the best few of the last are scored again."""
    gives_up: bool = False
    """Whether to fail once long chains of dropped values make ranking slow."""


def rematerialise(
    graph: Graph,
    groups: Sequence[Group],
    costs: Costs,
    free_bytes: int,
    heuristic: Heuristic,
    most_seconds: float = math.inf,
) -> list[Action] | None:
    """The groups, with recomputations, and a prefetch just before each offloaded value is needed.
    None if they don't fit, or would clearly take longer than `most_seconds`."""

    def simulate(variant: Heuristic, most_offloaded: float) -> list[Action] | None:
        simulation = _Simulation(graph, groups, costs, free_bytes, variant, most_offloaded)
        try:
            return keep_what_fits(graph, simulation.run(most_seconds), costs, free_bytes)
        except _DoesNotFitError:
            return None

    earlier = None
    for variant, most_offloaded in _with_costlier_copies(heuristic):
        try:
            # With copies too costly, the chains that must be recomputed may not fit.
            found = simulate(variant, most_offloaded)
            return simulate(earlier, math.inf) if found is None and earlier else found
        except _OffloadsTooMuchError:
            earlier = variant
    return None


def _with_costlier_copies(heuristic: Heuristic) -> Iterator[tuple[Heuristic, float]]:
    """The heuristic with ever costlier copies, each with the most bytes that it may offload.

    The first layers mustn't fill the host with values that are cheap to recompute, since later
    layers need it too. Nor are such values worth pinning most of a host's memory for.
    """
    host_bytes, weight = heuristic.host_bytes, heuristic.offload_weight
    if heuristic.recompute and host_bytes:
        modest = min(_NEARLY_FULL * host_bytes, max(host_bytes / 2, _MODEST_HOST_BYTES))
        for most in (modest, modest, *[_NEARLY_FULL * host_bytes] * 3):
            yield replace(heuristic, offload_weight=weight), most
            weight *= _COSTLIER
    yield replace(heuristic, offload_weight=weight), math.inf


class _DoesNotFitError(Exception):
    pass


class _OffloadsTooMuchError(Exception):
    pass


class _Simulation:
    """Runs the groups in order, and evicts values whenever the next one doesn't fit."""

    def __init__(
        self,
        graph: Graph,
        groups: Sequence[Group],
        costs: Costs,
        free_bytes: int,
        heuristic: Heuristic,
        most_offloaded: float,
    ) -> None:
        self.graph, self.groups, self.costs = graph, groups, costs
        self.free_bytes, self.heuristic = free_bytes, heuristic
        self.most_offloaded = most_offloaded
        self.results = set(graph.results) - graph.stored
        self.maker = {value: group for group in groups for value in group.writes}
        # Small values count as always there: the schedule keeps one for as long as it is read.
        self.managed = {
            value for value in self.maker if value not in self.results and not graph.is_small(value)
        }
        self.managed |= graph.streamed | graph.stored
        self.sources = {group: [v for v in group.reads if v in self.managed] for group in groups}
        self.uses: dict[Value, list[int]] = defaultdict(list)
        self.dependents: dict[Value, list[Value]] = defaultdict(list)
        for position, group in enumerate(groups):
            for value in group.reads:
                self.uses[value].append(position)
                self.dependents[value] += [v for v in group.writes if v in self.managed]
        self.starts = [0.0, *accumulate(costs.seconds[group] for group in groups)]
        self.deadlines = last_chances_to_recompute(graph, groups) if heuristic.recompute else {}

        self.schedule: list[Action] = []
        self.now = 0
        self.repeats_left = _MOST_REPEATS_PER_TILE * len(groups) if graph.is_tiled else math.inf
        self.live = 0
        self.clock = 0.0
        self.stream_free_at = 0.0
        self.resident: dict[Value, float] = {}  # with the time at which each was made
        self.arrivals: dict[Value, int] = {}
        # Resident values that no later group reads, but that dropped values may be made from.
        self.past: set[Value] = set()
        self.needed_at: dict[int, list[Value]] = defaultdict(list)  # when each rejoins `past`
        # Values that nothing needs any more. Only dropping a needed value can change that.
        self.unneeded: set[Value] = set()
        self.shortlist: list[tuple[float, Value]] = []
        self.until_ranking = self.visits = 0
        self.made: set[Value] = set()
        self.offloaded = set(graph.streamed)
        self.host = HostBlocks()
        self.fetched: set[Value] = set()
        self.locks: Counter[Value] = Counter()

    def run(self, most_seconds: float) -> list[Action]:
        most_visits = _VISITS_PER_GROUP * len(self.groups) if self.heuristic.gives_up else math.inf
        for position, group in enumerate(self.groups):
            self.now = position
            self.past.update(v for v in self.needed_at.pop(position, ()) if v in self.resident)
            self._run_with_sources(group)
            least_seconds = self.clock + self.starts[-1] - self.starts[position + 1]
            if least_seconds > _PRUNED * most_seconds or self.visits > most_visits:
                raise _DoesNotFitError
            for value in group.reads + group.writes:
                is_done = not self.uses[value] or self.uses[value][-1] == self.now
                if is_done and value not in self.managed and value not in self.results:
                    self.live -= self.graph.new_bytes[value]
                elif is_done and value in self.resident:
                    self.past.add(value)
        return self.schedule

    def _run_with_sources(self, goal: Group) -> None:
        """Runs the group, after recomputing or prefetching whatever it reads that was evicted."""
        stack: list[tuple[Group, list[Value]]] = [(goal, [])]
        while stack:
            group, locked = stack[-1]
            missing = [value for value in self.sources[group] if value not in self.resident]
            # The costliest source goes first, while no other has to be held.
            value = max(missing, key=self._cost_to_remake, default=None)
            if value is None or value in self.offloaded:
                fresh = [v for v in self.sources[group] if v in self.resident and v not in locked]
                locked += fresh
                self.locks.update(fresh)
            if value is None:
                self._perform(group, again=group is not goal)
                self.locks.subtract(locked)
                stack.pop()
                if stack:
                    made = [v for v in self.sources[stack[-1][0]] if v in group.writes]
                    stack[-1][1].extend(made)
                    self.locks.update(made)
            elif value in self.offloaded:
                self._perform(Copy(Move.PREFETCH, value), again=True)
                self.fetched.add(value)
            else:
                stack.append((self.maker[value], []))

    def _perform(self, action: Action, *, again: bool) -> None:
        self.repeats_left -= again and isinstance(action, Group)
        if len(self.schedule) > _MOST_RUNS_PER_GROUP * len(self.groups) or self.repeats_left < 0:
            raise _DoesNotFitError
        sizes = self.graph.new_bytes
        workspace = self.costs.workspaces[action] if isinstance(action, Group) else 0
        self._free_memory(workspace + sum(sizes[value] for value in action.writes))
        self.schedule.append(action)
        self.clock += self.costs.seconds[action] if isinstance(action, Group) else 0
        for value in action.writes:
            if value in self.managed:
                if value not in self.resident:
                    self.live += sizes[value]
                    self.arrivals[value] = len(self.schedule)
                if not self.uses[value] or self.uses[value][-1] < self.now:
                    self.past.add(value)
                self.resident[value] = self.clock
                self.made.add(value)
            elif not again:
                self.live += sizes[value]
            if value in self.graph.stored and not again:
                self._offload(value)

    def _free_memory(self, size: int) -> None:
        while self.live + size > self.free_bytes:
            dead = sorted(self._dead(), key=self.arrivals.__getitem__)
            for victim in dead or [self._cheapest_to_lose()]:
                if self.live + size > self.free_bytes:
                    del self.resident[victim]
                    self.past.discard(victim)
                    self.live -= self.graph.sizes[victim]

    def _dead(self) -> Iterator[Value]:
        for value in [value for value in self.past if not self.locks[value]]:
            if (need := self._demand(value, 0)[0]) is None:
                yield value
            elif need > self.now:
                self.past.remove(value)
                self.needed_at[need].append(value)

    def _cheapest_to_lose(self) -> Value:
        """Chooses the value to evict, and offloads it if that is cheaper than recomputing it."""
        self.until_ranking -= 1
        victim, offload = self._next_on_shortlist() if self.until_ranking > 0 else (None, False)
        if victim is None:
            self._free_on_host()
            self.until_ranking = count = self.heuristic.evictions_per_ranking
            (_, victim, offload), *rest = self._ranking(_SHORTLIST_PER_EVICTION * (count - 1) + 1)
            self.shortlist = [(score, value) for score, value, _ in rest if value is not None]
        if victim is None:
            raise _DoesNotFitError
        if offload and victim not in self.offloaded:
            self._offload(victim)
            self.host.take(victim, padded(self.graph.sizes[victim]))
            if self.host.held_since(self.arrivals[victim]) > self.most_offloaded:
                raise _OffloadsTooMuchError
        if victim not in self.offloaded:
            self.unneeded.clear()
        return victim

    def _free_on_host(self) -> None:
        """Frees the host blocks that nothing needs. That is slow, so it waits until the host
        fills."""
        if self.host.taken_bytes > _WATCHED_SHARE * self.heuristic.host_bytes:
            fetched = (value for value in self.host.sizes if value in self.fetched)
            unneeded = [value for value in fetched if self._demand(value, 0)[0] is None]
            self.host.free(
                {value: self.arrivals[value] for value in unneeded if not self.locks[value]}
            )

    def _next_on_shortlist(self) -> tuple[Value | None, bool]:
        """Scores mostly rise, so a value that still beats the others' old scores is the best."""
        while len(self.shortlist) > 1:
            _, value = heappop(self.shortlist)
            if value in self.resident and not self.locks[value]:
                score, offload = self._score(value, math.inf)
                if score <= self.shortlist[0][0] and score < math.inf:
                    return value, offload
                if score < math.inf:
                    heappush(self.shortlist, (score, value))
        return None, False

    def _ranking(self, count: int) -> list[tuple[float, Value | None, bool]]:
        """The `count` cheapest values to evict, each with whether to offload it. None pads the
        list."""
        ranking: list[tuple[float, Value | None, bool]] = [(math.inf, None, False)] * count
        for value in self.resident:
            if not self.locks[value]:
                score, offload = self._score(value, ranking[-1][0])
                if score < ranking[-1][0]:
                    insort(ranking, (score, value, offload), key=itemgetter(0))
                    ranking.pop()
        return ranking

    def _score(self, value: Value, to_beat: float) -> tuple[float, bool]:
        """The cost of evicting the value for what that gains, and whether it is best offloaded."""
        by_offload = self.heuristic.offload_weight * self._cost_to_offload(value)
        uses = self.uses[value]
        # The value is needed by its own next use at the latest, which bounds the gain.
        latest = uses[bisect_left(uses, self.now)] if uses and uses[-1] >= self.now else -1
        to_match = to_beat * self._gain(value, latest)
        enough = to_match / self.heuristic.dependents_weight if by_offload >= to_match else math.inf
        next_use, dependents_cost, last_need = self._demand(value, enough)
        if next_use is None:
            return 0, False
        if dependents_cost > enough:
            return math.inf, False
        gain = self._gain(value, next_use)
        if last_need <= self.deadlines.get(value, -1) and value not in self.offloaded:
            cost = self.heuristic.dependents_weight * dependents_cost
            if not self._is_remade_by(value, next_use):
                cost += self._cost_to_remake(value, min(by_offload, to_beat * gain) - cost)
            if cost < by_offload:
                return cost / gain, False
        return by_offload / gain, True

    def _gain(self, value: Value, next_use: int) -> float:
        distance = self.starts[next_use] - self.starts[self.now]
        return self.graph.sizes[value] * (distance + 1e-6) ** self.heuristic.distance_power

    def _offload(self, value: Value) -> None:
        self.stream_free_at = self._copied_at(value)
        self.offloaded.add(value)

    def _is_remade_by(self, value: Value, position: int) -> bool:
        """Whether the value's group must run again by that position anyway, for another output."""
        return any(
            self._was_dropped(other) and self.now <= max(self.uses[other], default=-1) <= position
            for other in self.maker[value].writes
            if other != value
        )

    def _demand(self, value: Value, enough: float) -> tuple[int | None, float, int]:
        """The value's next need, the cost of the dropped values that come from it, and its last
        need. Recomputing those counts as a need. The search stops once they cost over `enough`."""
        first, last, makers = len(self.groups), -1, set[Group]()
        cost, seen, stack = 0.0, {value}, [] if value in self.unneeded else [value]
        while stack and cost <= enough:
            current = stack.pop()
            uses = self.uses[current]
            if uses and uses[-1] >= self.now:
                first, last = min(first, uses[bisect_left(uses, self.now)]), max(last, uses[-1])
                if current != value and (maker := self.maker[current]) not in makers:
                    makers.add(maker)
                    cost += self.costs.seconds[maker]
            for dependent in self.dependents[current]:
                is_new = dependent not in seen and dependent not in self.unneeded
                if is_new and self._was_dropped(dependent):
                    seen.add(dependent)
                    stack.append(dependent)
        self.visits += len(seen)
        if last < 0:
            self.unneeded |= seen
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
        held = self.host.held_since(self.arrivals[value])
        if held + padded(self.graph.sizes[value]) > self.heuristic.host_bytes:
            return math.inf
        if not self.graph.can_offload(value):
            return math.inf
        # The prefetch is assumed to overlap as well as the offload does.
        exposed = min(seconds, max(0, self._copied_at(value) - self.clock))
        return 2 * (exposed + hardware.copy_drag * seconds + 2 * hardware.launch_seconds)

    def _copy_seconds(self, value: Value) -> float:
        return self.costs.hardware.copy_seconds(self.graph, value)

    def _copied_at(self, value: Value) -> float:
        return max(self.stream_free_at, self.resident[value]) + self._copy_seconds(value)
