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
from .resident_state import kept_state
from .scans import Strategy, choose_checkpoints, remat_scans, unroll_short_scans
from .scheduler import Limits, Scheduler, body_limits
from .tilings import Tiling, in_rows, loops_over_more, tiled, tilings_for, tilings_like
from .workspace import Kernels

Policy = Literal["auto", "recompute", "offload", "none"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

_STACK_SHARES = (0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.03, 0.01)
"""Of the free bytes, for all that scans stack for their gradients."""
_SHARES_FOR_SLOTS = (0.93, 0.77, 0.6, 0.42)
"""More of them, for Revolve, where each slot saves steps."""
_SCAN_PATIENCE = 8
"""So many forms of the scans are tried that are leaner than the best plan's."""
_LEAST_GAIN = 0.01
_MOST_SLOWER_AGAIN = 1.1
_MOST_PACKINGS, _SHARE_OF_EXCESS, _LEAST_STEP = 8, 0.5, 0.015
_LEANEST_WITHIN = 1.08
_STACKS_IN_FREE_BYTES = 8
"""A scan over streamed stacks that take a larger share is unrolled."""
_SECONDS_WORTH_UNROLLING = 5
"""So is one in a longer step, if not even one iteration's residuals fit. Its faster steps soon
repay the longer compilation."""


def check_policy(policy: Policy) -> None:
    if policy not in POLICIES:
        raise ValueError(f"The policy {policy!r} is not one of {', '.join(POLICIES)}.")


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
        self._policy, self._recomputes = policy, policy in ("auto", "recompute")
        self._host_bytes = host_bytes if policy in ("auto", "offload") else 0
        self._plan_body = cache(self._search)
        self._scheduler = Scheduler(hardware, self._recomputes, self._plan_body)
        self._tiled = cache(partial(tiled, hardware=hardware, effort=effort))
        self._unrolled = cache(partial(unroll_short_scans, effort=effort))
        self._in_rows = cache(partial(in_rows, hardware=hardware))
        self._remat_scans = cache(remat_scans)
        self._tilings = WeakKeyDictionary[Candidate, Tiling | None]()
        """That which each candidate came from."""

    @property
    def kernels(self) -> Kernels:
        return self._scheduler.kernels

    def learn(self, kernels: Kernels) -> None:
        """Replaces all that it knows of them."""
        self._scheduler.kernels = kernels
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
            if found := self._scheduler.schedule(like.graph, limits, to_beat, thorough=True):
                return found
        forms = dict.fromkeys([self._unrolled_if_faster(graph, limits.free_for(graph)), graph])
        if not graph.streamed:
            return next(filter(None, (self._search(own, limits, True) for own in forms)), None)
        tries = (self._plan_streamed(own, graph, limits) for own in forms)
        best, fixed = next(filter(None, tries), None), self._always_streamed
        if not best or not self._is_worth_keeping(graph, graph.streamed - fixed, best):
            return best
        resident = self._scheduler.streaming(graph, graph.streamed & fixed)
        return self._search(resident, limits, True, best) or best

    def _unrolled_if_faster(self, graph: Graph, free_bytes: int) -> Graph:
        """A scan holds whole the stacks that it runs over, and its carries all through its body."""
        rows = (
            self._in_rows(graph, free_bytes // _STACKS_IN_FREE_BYTES) if graph.streamed else graph
        )
        pairs = self._scheduler.pairs(rows)
        is_tight = any(pair.residual_bytes > pair.forward.length * free_bytes for pair in pairs)
        is_long = is_tight and self.unchanged(rows).seconds > _SECONDS_WORTH_UNROLLING
        return self._unrolled(rows) if is_long else rows

    def _plan_streamed(self, graph: Graph, source: Graph, limits: Limits) -> Candidate | None:
        """With all streamed that may be, and then with more and more of the state on the device."""
        if not (best := self._search(graph, limits, True, refines=False)):
            return None
        for kept in kept_state(source, limits.free_for(source), self._always_streamed):
            if self._is_worth_keeping(source, kept, best):
                streaming = self._scheduler.streaming(graph, graph.streamed - kept)
                best = self._search(streaming, limits, True, best, refines=False) or best
        packs = packed_need(best) <= limits.packed_bytes
        to_beat = best.seconds * (1 - _LEAST_GAIN if packs else _MOST_SLOWER_AGAIN)
        refined = self._scheduler.schedule(best.graph, limits, to_beat, thorough=True) or best
        self._tilings[refined] = self._tilings.get(best)
        return refined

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
        return self._scheduler.unchanged(graph)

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
                self._scheduler.schedule(graph, limits, to_beat, thorough=False)
                if graph.streamed
                else None
            )
        good_enough = unchanged.seconds * (1 + _LEAST_GAIN) if thorough else math.inf
        search = partial(self._best_rewrite, limits, unchanged.seconds, good_enough, set())
        best = search(graph, rival, False) or search(graph, None, True)
        if not best and not limits.is_body and (unrolled := self._unrolled(graph)) is not graph:
            best = search(unrolled, None, True)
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
        """Goes to finer and finer tiles, for as long as that gains. If the plan is still slow then,
        it skips to the size at which loops take in more of the step."""
        free_bytes, levels_in_vain, last_gain = limits.free_for(graph), 0, math.inf
        levels = tilings_for(
            free_bytes, self.hardware, in_slices=not limits.is_body, is_last_resort=is_last_resort
        )
        won = self._tilings.get(best) if best else None
        # What gained nothing with more state streamed seldom gains now.
        if best and not has_tiles(best):
            levels = islice(levels, 1)
        elif best and won:
            levels = tilings_like(won, levels, sizes_to_try_again(best))
        has_patience = True
        for level in levels:
            before, count = best, len(tried)
            for tiling in level:
                if not (has_patience or loops_over_more(graph, tiling, self.hardware)):
                    continue
                slowdown = slowdown_of(best, unchanged_seconds) if best else math.inf
                if best and tiling and not won and not may_beat(graph, tiling, best, slowdown):
                    continue
                if not best and waits_for_last_resort(graph, tiling, self._tiled(graph, level[0])):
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
            if best and len(tried) > count > 0 and not has_slices_left(graph, level, free_bytes):
                levels_in_vain = levels_in_vain + 1 if best is before else 0
                slowdown = slowdown_of(best, unchanged_seconds)
                has_scans = bool(self._scheduler.pairs(graph))
                if levels_in_vain > patience(best, slowdown, has_scans=has_scans):
                    if not (has_patience and is_slow(slowdown)):
                        break
                    has_patience = False
        return best

    def _challenge(self, best: Candidate | None, graph: Graph, limits: Limits) -> Candidate | None:
        to_beat, by_holes = math.inf, self._scheduler.slowdown_by_holes
        if best:
            to_beat = best.seconds * (1 - _LEAST_GAIN)
            to_beat *= by_holes(best.graph, limits) / by_holes(graph, limits)
        return self._scheduler.schedule(graph, limits, to_beat, thorough=False)

    def _rewritten(self, graph: Graph, limits: Limits, tiling: Tiling | None) -> Iterator[Graph]:
        if self._scheduler.least_bytes(self._tiled(graph, tiling)) <= limits.device_bytes:
            for leaner in self._with_leaner_scans(graph, limits):
                yield self._tiled(leaner, tiling)

    def _with_leaner_scans(self, graph: Graph, limits: Limits) -> Iterator[Graph]:
        yield graph
        pairs, free_bytes = self._scheduler.pairs(graph), limits.free_for(graph)
        # A body's values have no shardings, which their copies would need.
        host_bytes = 0 if graph.mesh else limits.host_bytes
        for pair in pairs:
            # No way to save residuals helps a body that doesn't fit by itself.
            body, share = pair.backward.body, graph.share_on_device(pair.backward.op)
            if not self._plan_body(body, body_limits(body, free_bytes / share, host_bytes), False):
                return
        total = sum(pair.residual_bytes for pair in pairs)
        ways: list[Strategy] = ["nest"]
        ways += ("offload", "offload more", "nest and offload") if host_bytes else ("keep",)
        shares = sorted(_STACK_SHARES + _SHARES_FOR_SLOTS, reverse=True) if pairs else []
        for share, strategy in product(shares, ways):
            choices = []
            for pair in pairs:
                own = pair.residual_bytes / total
                choices.append(
                    choose_checkpoints(
                        pair,
                        int(own * share * free_bytes),
                        self.hardware,
                        recompute=self._recomputes,
                        strategy=strategy,
                        host_bytes=int(own * host_bytes),
                    )
                )
            if share in _STACK_SHARES or any(own and own.slots for own in choices):
                yield self._remat_scans(graph, tuple(filter(None, choices)))
