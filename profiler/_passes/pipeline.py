"""The planner: from a graph and a budget to the fastest schedule that is estimated to fit.

Scans that save less and operations in tiles both cost time, and both leave more memory for the
values that would otherwise be recomputed or offloaded. So each is tried with lower and lower limits
until the estimated time stops falling.
"""

import math
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import cache, partial
from itertools import islice, product
from typing import Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary

from .._ir import Candidate, Graph, Group, Hardware, Value, bodies_of, iterations_of
from .estimate import estimate, own_bytes, stored_in_passing
from .fuse import fusion_groups
from .order import order_for_memory
from .packing import guessed_holes, packed_need
from .scans import Way, choose_checkpoints, remat_scans, scan_pairs, unroll_short_scans
from .search import fastest_schedule, heuristics_for
from .state import kept_state
from .tilings import Tiling, in_rows, rounded_down, tiled, tilings_for, tilings_like
from .workspace import Kernels, with_algorithms

Policy = Literal["auto", "recompute", "offload", "none"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

_STACK_SHARES = (0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.03, 0.01)
"""Of the free bytes, for all that scans stack for their gradients."""
_SHARES_FOR_SLOTS = (0.93, 0.77, 0.6, 0.42)
"""More of them, for Revolve, where each slot saves steps."""
_SCAN_PATIENCE = 8
"""So many forms of the scans are tried that are leaner than the best plan's."""
_BODY_SHARE = 0.95
"""Of what a loop's own operands and outputs leave. The rest is for values that outlive it."""
_LEAST_GAIN = 0.01
_SLOW = 1.3
"""Only a plan that takes longer, for the unchanged step's time, is worth many small tiles."""
_FAST = 1.25
_SLOWDOWN_PER_HOLE = 0.4
_LONG = 5000
"""Operations, past which still more tiles take long to plan, and are tried only if need be."""
_MOST_SLOWER_AGAIN = 1.1
_MOST_PACKINGS, _SHARE_OF_EXCESS, _LEAST_STEP = 8, 0.5, 0.015
_LEANEST_WITHIN = 1.08
_SLICES_IN_FREE_BYTES, _STACKS_IN_FREE_BYTES = 12, 8


def check_policy(policy: Policy) -> None:
    if policy not in POLICIES:
        raise ValueError(f"The policy {policy!r} is not one of {', '.join(POLICIES)}.")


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


class Planner:
    """It remembers the graphs that it has written, so that planning again is quick."""

    def __init__(
        self,
        hardware: Hardware,
        policy: Policy,
        host_bytes: int,
        always_streamed: Set[Value] = frozenset(),
        effort: float = 1,
    ) -> None:
        """With less `effort`, it unrolls fewer tiles."""
        self.hardware, self._always_streamed = hardware, always_streamed
        self.kernels: Kernels = {}
        self._policy, self._recomputes = policy, policy in ("auto", "recompute")
        self._host_bytes = host_bytes if policy in ("auto", "offload") else 0
        self._pairs, self._remat_scans = cache(scan_pairs), cache(remat_scans)
        self._tiled, self._groups = (
            cache(partial(tiled, hardware=hardware, effort=effort)),
            cache(_groups),
        )
        self._unrolled = cache(partial(unroll_short_scans, effort=effort))
        self._tilings = WeakKeyDictionary[Candidate, Tiling | None]()
        self._in_rows = cache(partial(in_rows, hardware=hardware))
        self._streaming, self._plan_body = cache(_streaming), cache(self._search)

    def learn(self, kernels: Kernels) -> None:
        """Replaces all that it knows of them."""
        self.kernels = kernels
        self._plan_body.cache_clear()

    def plan(
        self,
        graph: Graph,
        budget_bytes: int,
        *,
        like: Candidate | None = None,
        packed_bytes: float = math.inf,
    ) -> Candidate | None:
        """`like` is a plan for nearly the same costs and budget, whose tiles are tried first."""
        limits = Limits(budget_bytes, self._host_bytes, packed_bytes=packed_bytes)
        if like and not like.is_unchanged:
            to_beat = _MOST_SLOWER_AGAIN * like.seconds
            if found := self._schedule(like.graph, limits, to_beat, thorough=True):
                return found
        if not graph.streamed:
            return self._search(graph, limits, True)
        free_bytes = limits.free_for(graph)
        best = self._plan_streamed(
            self._in_rows(graph, free_bytes // _STACKS_IN_FREE_BYTES), graph, limits
        )
        if not best and self._in_rows(graph, free_bytes // _STACKS_IN_FREE_BYTES) is not graph:
            best = self._plan_streamed(graph, graph, limits)
        if not best or not self._is_worth_keeping(
            graph, graph.streamed - self._always_streamed, best
        ):
            return best
        resident = self._streaming(graph, graph.streamed & self._always_streamed)
        return self._search(resident, limits, True, best) or best

    def _plan_streamed(self, graph: Graph, source: Graph, limits: Limits) -> Candidate | None:
        """With all streamed that may be, and then with more and more of the state on the device."""
        if not (best := self._search(graph, limits, True, refines=False)):
            return None
        for kept in kept_state(source, limits.free_for(source), self._always_streamed):
            if self._is_worth_keeping(source, kept, best):
                streaming = self._streaming(graph, graph.streamed - kept)
                best = self._search(streaming, limits, True, best, refines=False) or best
        return (
            self._schedule(best.graph, limits, _MOST_SLOWER_AGAIN * best.seconds, thorough=True)
            or best
        )

    def _is_worth_keeping(self, graph: Graph, arrays: Set[Value], best: Candidate) -> bool:
        seconds = 2 * graph.bytes_of(arrays) / self.hardware.link_bytes_per_second
        return seconds > _LEAST_GAIN * best.seconds

    def plan_with_holes(
        self, graph: Graph, budget_bytes: int, *, like: Candidate | None = None
    ) -> Candidate | None:
        """One whose packed need fits too, or else the tightest that it came upon. Like plans have
        very unlike holes, so it goes down by only a part of each excess."""
        free_bytes, found = budget_bytes - graph.given_bytes, None
        if not like:
            aim = budget_bytes - guessed_holes(graph, free_bytes)
        elif (excess := packed_need(like) - budget_bytes) > 0:
            aim = like.need_bytes - excess
        else:
            aim = like.graph.given_bytes + like.free_bytes
        packed = budget_bytes if graph.streamed else math.inf
        for _ in range(_MOST_PACKINGS):
            if not (tighter := self.plan(graph, aim, like=found or like, packed_bytes=packed)):
                break
            found = tighter
            if (excess := packed_need(found) - budget_bytes) <= 0:
                break
            aim = found.need_bytes - int(_SHARE_OF_EXCESS * excess + _LEAST_STEP * free_bytes)
        return found

    def first_plan(self, graph: Graph, budget_bytes: int) -> Candidate | None:
        """Any that fits, with all streamed that may be."""
        return self._search(graph, Limits(budget_bytes, self._host_bytes), False)

    def unchanged(self, graph: Graph) -> Candidate:
        """With nothing streamed."""
        graph, groups = self._groups(self._streaming(graph, frozenset()))
        bodies = {op: list(map(self.unchanged, own)) for op in graph.ops if (own := bodies_of(op))}
        costs = estimate(graph, groups, self.hardware, bodies)
        costs = with_algorithms(graph, costs, self.kernels).costs
        # With fused attention, it is no longer the program as it was written.
        return Candidate(graph, groups, costs, 0, bodies, is_unchanged=not graph.savings)

    def leanest(self, graph: Graph) -> Candidate:
        """It depends on no budget, so a budget that it fits always works."""
        leanest = self.unchanged(graph)
        if graph.streamed:
            leanest = self.first_plan(graph, 2 * leanest.need_bytes) or leanest
        low = max(graph.given_bytes, leanest.need_bytes // 1024)
        while leanest.need_bytes > _LEANEST_WITHIN * low + 1:
            middle = math.isqrt(max(1, low) * leanest.need_bytes)
            if found := self.first_plan(graph, middle):
                leanest = found
            else:
                low = middle + 1
        return replace(leanest, free_bytes=leanest.peak_bytes)

    def _search(
        self,
        graph: Graph,
        limits: Limits,
        thorough: bool,
        rival: Candidate | None = None,
        *,
        refines: bool = True,
    ) -> Candidate | None:
        """Without `thorough`, the first that fits. None if none fits, or none beats the rival."""
        unchanged, free_bytes = self.unchanged(graph), limits.free_for(graph)
        if unchanged.peak_bytes <= free_bytes and not graph.streamed:
            return replace(unchanged, free_bytes=free_bytes)
        if free_bytes <= 0:
            return None
        if self._policy == "none":
            to_beat = rival.seconds if rival else math.inf
            return (
                self._schedule(graph, limits, to_beat, thorough=False) if graph.streamed else None
            )
        good_enough = unchanged.seconds * (1 + _LEAST_GAIN) if thorough else math.inf
        search = partial(self._best_rewrite, limits, unchanged.seconds, good_enough, set())
        best = search(graph, rival, False) or search(graph, None, True)
        if not best and not limits.is_body and (unrolled := self._unrolled(graph)) is not graph:
            best = search(unrolled, None, True)
        if not best or best is rival:
            return None
        if thorough and refines:
            return self._schedule(best.graph, limits, best.seconds, thorough=True) or best
        return best

    def _best_rewrite(
        self,
        limits: Limits,
        unchanged_seconds: float,
        good_enough: float,
        tried: set[Graph],
        graph: Graph,
        best: Candidate | None,
        is_last_resort: bool,
    ) -> Candidate | None:
        """Goes to finer and finer tiles, for as long as that gains."""
        free_bytes, levels_in_vain, last_gain = limits.free_for(graph), 0, math.inf
        levels = tilings_for(
            free_bytes, self.hardware, in_slices=not limits.is_body, is_last_resort=is_last_resort
        )
        won = self._tilings.get(best) if best else None
        # What gained nothing with more state streamed seldom gains now.
        if best and all(saving.how != "tile" for saving in best.savings):
            levels = islice(levels, 1)
        elif best and won:
            levels = tilings_like(won, levels, 1 if len(best.graph.ops) > _LONG else 2)
        for level in levels:
            before, count = best, len(tried)
            for tiling in level:
                if (
                    best
                    and tiling
                    and not won
                    and not _may_beat(graph, tiling, best, unchanged_seconds)
                ):
                    continue
                for number, rewritten in enumerate(self._rewritten(graph, limits, tiling)):
                    if rewritten not in tried:
                        tried.add(rewritten)
                        to_beat = math.inf
                        if best:
                            to_beat = best.seconds * (1 - _LEAST_GAIN)
                            to_beat *= self._drag(best.graph, limits) / self._drag(
                                rewritten, limits
                            )
                        if found := self._schedule(rewritten, limits, to_beat, thorough=False):
                            best, last_gain, self._tilings[found] = found, number, tiling
                    if best and best.seconds <= good_enough:
                        return best
                    if number >= last_gain + _SCAN_PATIENCE:
                        break
            if best and len(tried) > count > 0 and not _has_slices_left(graph, level, free_bytes):
                levels_in_vain = levels_in_vain + 1 if best is before else 0
                if levels_in_vain > self._patience(graph, best, best.seconds / unchanged_seconds):
                    break
        return best

    def _drag(self, graph: Graph, limits: Limits) -> float:
        """Large buffers leave holes, which will cost a plan with streams a part of its memory."""
        if not graph.streamed:
            return 1
        graph, groups = self._groups(graph)
        largest = max((graph.new_bytes[v] for group in groups for v in group.writes), default=0)
        return 1 + _SLOWDOWN_PER_HOLE * largest / limits.device_bytes

    def _patience(self, graph: Graph, best: Candidate, slowdown: float) -> int:
        """How many sizes of tiles in a row may gain nothing. Below zero, no more are tried."""
        if _is_long_and_fast(best, slowdown):
            return -1
        if best.graph.is_tiled and len(best.graph.ops) > _LONG:
            return 0 if slowdown > _SLOW**2 else -1
        # The first tiles are often too few to help, and a scan's stack fits only whole.
        return int(bool(self._pairs(graph)) or (slowdown > _SLOW and not best.graph.is_tiled))

    def _rewritten(self, graph: Graph, limits: Limits, tiling: Tiling | None) -> Iterator[Graph]:
        if self._least_bytes(self._tiled(graph, tiling)) <= limits.device_bytes:
            for leaner in self._with_leaner_scans(graph, limits):
                yield self._tiled(leaner, tiling)

    def _with_leaner_scans(self, graph: Graph, limits: Limits) -> Iterator[Graph]:
        yield graph
        pairs, free_bytes = self._pairs(graph), limits.free_for(graph)
        # A body's values have no shardings, which their copies would need.
        host_bytes = 0 if graph.mesh else limits.host_bytes
        for pair in pairs:
            # No way to save residuals helps a body that doesn't fit by itself.
            body, share = pair.backward.body, graph.share_on_device(pair.backward.op)
            if not self._plan_body(body, _body_limits(body, free_bytes / share, host_bytes), False):
                return
        total = sum(pair.residual_bytes for pair in pairs)
        ways: list[Way] = ["nest"]
        ways += ("offload", "offload more", "nest and offload") if host_bytes else ("keep",)
        shares = sorted(_STACK_SHARES + _SHARES_FOR_SLOTS, reverse=True) if pairs else []
        for share, way in product(shares, ways):
            choices = []
            for pair in pairs:
                own = pair.residual_bytes / total
                choices.append(
                    choose_checkpoints(
                        pair,
                        int(own * share * free_bytes),
                        self.hardware,
                        recompute=self._recomputes,
                        way=way,
                        host_bytes=int(own * host_bytes),
                    )
                )
            if share in _STACK_SHARES or any(own and own.slots for own in choices):
                yield self._remat_scans(graph, tuple(filter(None, choices)))

    def _least_bytes(self, graph: Graph) -> int:
        """With what the largest group reads and writes, apart from stacks that scans can shed."""
        graph, groups = self._groups(graph)
        stacks = {value for pair in self._pairs(graph) for value in pair.residuals}
        return graph.given_bytes + max((own_bytes(graph, own, stacks) for own in groups), default=0)

    def _schedule(
        self, graph: Graph, limits: Limits, to_beat: float, *, thorough: bool
    ) -> Candidate | None:
        """Plans the bodies, and then keeps, recomputes or offloads each of the graph's values."""
        if not self._recomputes and any(saving.recomputed_ops for saving in graph.savings):
            return None
        graph, groups = self._groups(graph)
        free_bytes = limits.free_for(graph)
        if any(own_bytes(graph, group) > free_bytes for group in groups):
            return None
        has_loops = to_beat < math.inf and any(map(bodies_of, graph.ops))
        if has_loops and self._least_seconds(graph, free_bytes) > _MOST_SLOWER_AGAIN * to_beat:
            return None
        bodies = {}
        for group in groups:
            if bodies_of(group.ops[-1]):
                bodies[group.ops[-1]] = self._plan_bodies(graph, group, limits, thorough)
        costs = estimate(graph, groups, self.hardware, bodies)
        algorithms = with_algorithms(graph, costs, self.kernels)
        start = Candidate(graph, groups, algorithms.costs, free_bytes, bodies)
        host_bytes = max(0, limits.host_bytes - start.offloaded_bytes - graph.state_bytes_on_host)
        tries = heuristics_for(
            start, self._recomputes, host_bytes, thorough=thorough, has_rival=to_beat < math.inf
        )
        packed_bytes = limits.packed_bytes if thorough else math.inf
        return fastest_schedule(start, algorithms, tries, to_beat, packed_bytes)

    def _least_seconds(self, graph: Graph, free_bytes: int) -> float:
        """Bodies can take long to plan, which makes them no faster. A scan in one runs once more
        if its residuals can't fit."""
        unchanged = self.unchanged(graph)
        seconds = unchanged.seconds
        for op, (body, *_) in unchanged.bodies.items():
            pairs = self._pairs(body.graph) if op.name == "scan" and not graph.mesh else ()
            again = [pair.forward.op for pair in pairs if pair.residual_bytes > 2 * free_bytes]
            groups = (group for group in body.costs.seconds if group.ops[-1] in again)
            seconds += iterations_of(op) * sum(body.costs.seconds[group] for group in groups)
        return seconds

    def _plan_bodies(
        self, graph: Graph, group: Group, limits: Limits, thorough: bool
    ) -> list[Candidate]:
        """One that can't fit stays as it is."""
        op, left = group.ops[-1], limits.free_for(graph) - own_bytes(graph, group)
        left -= stored_in_passing(graph, group, self.hardware)
        # Slots are numbered within a graph, so the scans of only one level may use them.
        has_slots = any(saving.how == "offload" and saving.size for saving in graph.savings)
        host_bytes = 0 if graph.mesh or has_slots else limits.host_bytes
        planned = []
        for body in bodies_of(op):
            own = _body_limits(body, _BODY_SHARE * left / graph.share_on_device(op), host_bytes)
            found = self._plan_body(body, own, thorough) if body.holds_only_arrays else None
            planned.append(found or self.unchanged(body))
        return planned


def _may_beat(graph: Graph, tiling: Tiling, best: Candidate, unchanged_seconds: float) -> bool:
    if tiling.kind == "slices":
        return bool(graph.streamed)
    if _is_long_and_fast(best, best.seconds / unchanged_seconds):
        return tiling.kind == "loops"
    if best.seconds >= _SLOW * unchanged_seconds:
        return True
    # These look into every loop's body, which takes long.
    if tiling.kind in ("wide", "sunk") and all(saving.how != "tile" for saving in best.savings):
        return False
    return tiling.finer == 1


def _is_long_and_fast(best: Candidate, slowdown: float) -> bool:
    """Each further tiling would take many seconds to write, for a few percent at most."""
    return len(best.graph.ops) > 2 * _LONG and slowdown < _FAST


def _has_slices_left(graph: Graph, level: list[Tiling | None], free_bytes: int) -> bool:
    """The step waits for each streamed array that is large for the budget, and it packs badly."""
    largest = max((graph.sizes[value] for value in graph.streamed), default=0)
    size = level[0].most_bytes if level[0] else largest
    return min(largest, size) > free_bytes / _SLICES_IN_FREE_BYTES


def _body_limits(body: Graph, free_bytes: float, host_bytes: int) -> Limits:
    return Limits(body.given_bytes + rounded_down(int(free_bytes)), host_bytes, is_body=True)


def _streaming(graph: Graph, streamed: frozenset[Value]) -> Graph:
    return graph if streamed == graph.streamed else replace(graph, streamed=streamed)


def _groups(graph: Graph) -> tuple[Graph, list[Group]]:
    """They are the same whatever is streamed."""
    resident, groups = fusion_groups(_streaming(graph, frozenset()))
    return _streaming(resident, graph.streamed), order_for_memory(resident, groups)
