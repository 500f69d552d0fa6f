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
from typing import Literal, get_args
from weakref import WeakKeyDictionary

from .._ir import Candidate, Graph, Hardware, Value
from .effort import (
    has_slices_left,
    has_tiles,
    is_slow,
    may_beat,
    patience,
    sizes_to_try_again,
    slowdown_of,
    waits_for_last_resort,
)
from .packing import guessed_holes, packed_need
from .pipeline import Pipeline
from .resident_state import kept_state
from .scans import Checkpoints, Strategy, choose_checkpoints, unroll_short_scans
from .scheduler import Limits, Scheduler, body_limits
from .tilings import Tiling, in_rows, loops_over_more, tilings_for, tilings_like
from .workspace import Kernels

Policy = Literal["auto", "recompute", "offload", "none"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

_STACK_SHARES = (0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.03, 0.01)
"""The shares of the free bytes that scans may fill with residuals, each tried in turn."""
_SHARES_FOR_SLOTS = (0.93, 0.77, 0.6, 0.42)
"""Further shares that are tried only with Revolve, where each extra slot saves steps."""
_SCAN_PATIENCE = 8
"""How many further choices of checkpoints are tried after the last one that gained."""
_LEAST_GAIN = 0.01
"""A plan counts as faster only if it saves this share of the time."""
_MOST_SLOWER_AGAIN = 1.1
"""When planning again, the earlier tiling is kept if it gets no slower than by this factor."""
_MOST_PACKINGS, _SHARE_OF_EXCESS, _LEAST_STEP = 8, 0.5, 0.015
"""The rounds of `plan_with_holes`, and what each takes off the target: a share of the excess, and a
share of the free bytes."""
_LEANEST_WITHIN = 1.08
"""The bisection in `leanest` stops once its bounds are within this factor."""
_STACKS_IN_FREE_BYTES = 8
"""A scan is unrolled if its streamed stacks take over the free bytes divided by this."""
_SECONDS_WORTH_UNROLLING = 5
"""In a step that takes longer, a scan is unrolled if not even one iteration's residuals fit. The
faster steps soon repay the longer compilation."""


def check_policy(policy: Policy) -> None:
    if policy not in POLICIES:
        raise ValueError(f"The policy {policy!r} is not one of {', '.join(POLICIES)}.")


class Planner:
    """Searches for plans. It caches the graphs that it rewrites, so planning again is quick."""

    def __init__(
        self,
        hardware: Hardware,
        policy: Policy,
        host_bytes: int,
        always_streamed: Set[Value] = frozenset(),
        effort: float = 1,
    ) -> None:
        """`always_streamed` arrays stay on the host whatever is free. With less `effort`, fewer
        tiles are unrolled."""
        self.hardware, self._always_streamed = hardware, always_streamed
        self._policy, self._recomputes = policy, policy in ("auto", "recompute")
        self._host_bytes = host_bytes if policy in ("auto", "offload") else 0
        self._plan_body = cache(self._search)
        self._pipeline = Pipeline(hardware, effort)
        self._scheduler = Scheduler(self._pipeline, self._recomputes, self._plan_body)
        self._unrolled = cache(partial(unroll_short_scans, effort=effort))
        self._in_rows = cache(partial(in_rows, hardware=hardware))
        self._tilings = WeakKeyDictionary[Candidate, Tiling | None]()
        """The tiling that each candidate came from."""

    @property
    def kernels(self) -> Kernels:
        return self._pipeline.kernels

    def learn(self, kernels: Kernels) -> None:
        """Replaces the measured kernels, and forgets the loop bodies planned with the old ones."""
        self._pipeline.kernels = kernels
        self._plan_body.cache_clear()

    def plan(
        self,
        graph: Graph,
        budget_bytes: int,
        *,
        like: Candidate | None = None,
        packed_bytes: float = math.inf,
    ) -> Candidate | None:
        """The fastest plan that is estimated to fit, or None.

        Args:
            like: A plan for nearly the same costs and budget, whose tiles are tried first.
            packed_bytes: Plans that need no more than this with XLA's holes are preferred.
        """
        limits = Limits(budget_bytes, self._host_bytes, packed_bytes=packed_bytes)
        if like and not like.is_unchanged:
            to_beat = _MOST_SLOWER_AGAIN * like.seconds
            if found := self._scheduler.schedule(like.graph, limits, to_beat, thorough=True):
                return found
        unrolled, best = self._unrolled_if_faster(graph, limits.free_for(graph)), None
        for variant in dict.fromkeys([unrolled, graph]):
            if graph.streamed:
                best = self._plan_streamed(variant, graph, limits)
            else:
                best = self._search(variant, limits, thorough=True)
            if best:
                break
        if not best or not graph.streamed:
            return best
        if not self._is_worth_keeping(graph, graph.streamed - self._always_streamed, best):
            return best
        resident = self._scheduler.with_streamed(graph, graph.streamed & self._always_streamed)
        return self._search(resident, limits, thorough=True, rival=best) or best

    def _unrolled_if_faster(self, graph: Graph, free_bytes: int) -> Graph:
        """Unrolls the scans that cost too much memory as loops: a scan holds its stacks whole, and
        its carries throughout its body."""
        rows = (
            self._in_rows(graph, free_bytes // _STACKS_IN_FREE_BYTES) if graph.streamed else graph
        )
        pairs = self._scheduler.scan_pairs(rows)
        is_tight = any(pair.residual_bytes > pair.forward.length * free_bytes for pair in pairs)
        is_long = is_tight and self.unchanged(rows).seconds > _SECONDS_WORTH_UNROLLING
        return self._unrolled(rows) if is_long else rows

    def _plan_streamed(self, graph: Graph, source: Graph, limits: Limits) -> Candidate | None:
        """Plans with everything streamed, and then with more and more state kept on the device.
        `source` is the graph before any unrolling."""
        if not (best := self._search(graph, limits, thorough=True, refines=False)):
            return None
        for kept in kept_state(source, limits.free_for(source), self._always_streamed):
            if self._is_worth_keeping(source, kept, best):
                streaming = self._scheduler.with_streamed(graph, graph.streamed - kept)
                best = (
                    self._search(streaming, limits, thorough=True, rival=best, refines=False)
                    or best
                )
        packs = packed_need(best) <= limits.packed_bytes
        to_beat = best.seconds * (1 - _LEAST_GAIN if packs else _MOST_SLOWER_AGAIN)
        refined = self._scheduler.schedule(best.graph, limits, to_beat, thorough=True) or best
        self._tilings[refined] = self._tilings.get(best)
        return refined

    def _is_worth_keeping(self, graph: Graph, arrays: Set[Value], best: Candidate) -> bool:
        """Whether copying these arrays both ways is a noticeable part of the plan's time."""
        seconds = 2 * graph.bytes_of(arrays) / self.hardware.copy_bytes_per_second
        return seconds > _LEAST_GAIN * best.seconds

    def plan_with_holes(
        self, graph: Graph, budget_bytes: int, *, like: Candidate | None = None
    ) -> Candidate | None:
        """A plan that also fits with the holes that XLA will leave, or else the tightest found.

        Similar plans have very different holes, so each round lowers the target by only a part of
        the excess.
        """
        free_bytes, found = budget_bytes - graph.given_bytes, None
        if not like:
            target = budget_bytes - guessed_holes(graph, free_bytes)
        elif (excess := packed_need(like) - budget_bytes) > 0:
            target = like.need_bytes - excess
        else:
            target = like.graph.given_bytes + like.free_bytes
        packed = budget_bytes if graph.streamed else math.inf
        for _ in range(_MOST_PACKINGS):
            if not (tighter := self.plan(graph, target, like=found or like, packed_bytes=packed)):
                break
            found = tighter
            if (excess := packed_need(found) - budget_bytes) <= 0:
                break
            target = found.need_bytes - int(_SHARE_OF_EXCESS * excess + _LEAST_STEP * free_bytes)
        return found

    def first_plan(self, graph: Graph, budget_bytes: int) -> Candidate | None:
        """The first plan that fits, however slow, with everything streamed that may be."""
        return self._search(graph, Limits(budget_bytes, self._host_bytes), thorough=False)

    def unchanged(self, graph: Graph) -> Candidate:
        return self._scheduler.unchanged(graph)

    def leanest(self, graph: Graph) -> Candidate:
        """Bisects for the plan that needs the least memory. The result depends on no budget, so any
        budget that it fits is sure to work."""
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
        """The fastest plan, or without `thorough` the first that fits. None if nothing fits, or
        nothing beats the rival. `refines` tries all heuristics on the winning graph."""
        unchanged, free_bytes = self.unchanged(graph), limits.free_for(graph)
        if unchanged.peak_bytes <= free_bytes and not graph.streamed:
            return replace(unchanged, free_bytes=free_bytes)
        if free_bytes <= 0:
            return None
        if self._policy == "none":
            if not graph.streamed:
                return None
            to_beat = rival.seconds if rival else math.inf
            return self._scheduler.schedule(graph, limits, to_beat, thorough=False)
        good_enough = unchanged.seconds * (1 + _LEAST_GAIN) if thorough else math.inf
        search = partial(self._best_rewrite, limits, unchanged.seconds, good_enough, set())
        best = search(graph, rival, is_last_resort=False)
        best = best or search(graph, None, is_last_resort=True)
        if not best and not limits.is_body and (unrolled := self._unrolled(graph)) is not graph:
            best = search(unrolled, None, is_last_resort=True)
        if not best or best is rival:
            return None
        if thorough and refines:
            return self._scheduler.schedule(best.graph, limits, best.seconds, thorough=True) or best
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
        """Tries smaller and smaller tiles, for as long as that gains. If the plan is still slow
        then, it skips to the size at which tile loops take in more of the step.

        A level is all the tilings of one size. `tried` gathers the graphs that were scheduled.
        """
        free_bytes, levels_in_vain, last_gain = limits.free_for(graph), 0, math.inf
        levels = tilings_for(
            free_bytes, self.hardware, in_slices=not limits.is_body, is_last_resort=is_last_resort
        )
        winner = self._tilings.get(best) if best else None
        # A tiling that gained nothing with more state streamed seldom gains now.
        if best and not has_tiles(best):
            levels = islice(levels, 1)
        elif best and winner:
            levels = tilings_like(winner, levels, sizes_to_try_again(best))
        has_patience = True
        for level in levels:
            best_before, tried_before = best, len(tried)
            for tiling in level:
                if not (has_patience or loops_over_more(graph, tiling, self.hardware)):
                    continue
                slowdown = slowdown_of(best, unchanged_seconds) if best else math.inf
                if best and tiling and not winner and not may_beat(graph, tiling, best, slowdown):
                    continue
                if not best:
                    in_loops = self._pipeline.rewrite(graph, level[0])
                    if waits_for_last_resort(graph, tiling, in_loops):
                        continue
                for number, rewritten in enumerate(self._rewritten(graph, limits, tiling)):
                    if rewritten not in tried:
                        tried.add(rewritten)
                        if found := self._challenge(best, rewritten, limits):
                            best, last_gain, self._tilings[found] = found, number, tiling
                    if best and best.seconds <= good_enough:
                        return best
                    if number >= last_gain + _SCAN_PATIENCE:
                        break
            has_new_graphs = len(tried) > tried_before > 0
            if best and has_new_graphs and not has_slices_left(graph, level, free_bytes):
                levels_in_vain = levels_in_vain + 1 if best is best_before else 0
                slowdown = slowdown_of(best, unchanged_seconds)
                has_scans = bool(self._scheduler.scan_pairs(graph))
                if levels_in_vain > patience(best, slowdown, has_scans=has_scans):
                    if not (has_patience and is_slow(slowdown)):
                        break
                    has_patience = False
        return best

    def _challenge(self, best: Candidate | None, graph: Graph, limits: Limits) -> Candidate | None:
        """The graph's plan, if it is clearly faster than the best so far."""
        to_beat, by_holes = math.inf, self._scheduler.slowdown_by_holes
        if best:
            to_beat = best.seconds * (1 - _LEAST_GAIN)
            to_beat *= by_holes(best.graph, limits) / by_holes(graph, limits)
        return self._scheduler.schedule(graph, limits, to_beat, thorough=False)

    def _rewritten(self, graph: Graph, limits: Limits, tiling: Tiling | None) -> Iterator[Graph]:
        """The tiled graph, with scans that save less and less."""
        tiled = self._pipeline.rewrite(graph, tiling)
        if self._scheduler.least_bytes(tiled) <= limits.device_bytes:
            yield tiled
            for checkpoints in self._checkpoints_to_try(graph, limits):
                yield self._pipeline.rewrite(graph, tiling, checkpoints)

    def _checkpoints_to_try(
        self, graph: Graph, limits: Limits
    ) -> Iterator[tuple[Checkpoints, ...]]:
        pairs, free_bytes = self._scheduler.scan_pairs(graph), limits.free_for(graph)
        # A body's values have no shardings, which their copies would need.
        host_bytes = 0 if graph.mesh else limits.host_bytes
        for pair in pairs:
            # No choice of checkpoints helps if a body doesn't fit by itself.
            body, share = pair.backward.body, graph.share_on_device(pair.backward.op)
            if not self._plan_body(body, body_limits(body, free_bytes / share, host_bytes), False):
                return
        total = sum(pair.residual_bytes for pair in pairs)
        strategies: list[Strategy] = ["nest"]
        strategies += ("offload", "offload more", "nest and offload") if host_bytes else ("keep",)
        shares = sorted(_STACK_SHARES + _SHARES_FOR_SLOTS, reverse=True) if pairs else []
        for share, strategy in product(shares, strategies):
            choices = []
            for pair in pairs:
                weight = pair.residual_bytes / total
                choices.append(
                    choose_checkpoints(
                        pair,
                        int(weight * share * free_bytes),
                        self.hardware,
                        recompute=self._recomputes,
                        strategy=strategy,
                        host_bytes=int(weight * host_bytes),
                    )
                )
            if share in _STACK_SHARES or any(choice and choice.slots for choice in choices):
                yield tuple(filter(None, choices))
