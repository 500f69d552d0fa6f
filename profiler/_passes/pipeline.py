"""The planner: from a graph and its free bytes to the fastest schedule that is estimated to fit.

Scans that save less and operations in tiles both cost time, and both leave more memory for the
values that would otherwise be recomputed or offloaded. So each is tried with lower and lower limits
until the estimated time stops falling.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Literal, NamedTuple, get_args

from .._ir import (
    Candidate,
    Graph,
    Hardware,
    Stage,
    bodies_of,
)
from .estimate import estimate, own_bytes
from .fuse import group_into_nodes
from .order import order_for_memory
from .scans import choose_checkpoints, remat_scans, scan_pairs
from .search import fastest_schedule, heuristics_for
from .simplify import open_branches
from .tile import tile_in_loops, unroll_tiles
from .workspace import with_algorithms

Policy = Literal["auto", "recompute", "offload", "none"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

_STACK_SHARES = (0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.03, 0.01)
"""Of the free bytes, for all that scans stack for their gradients."""
_NESTING_SHARES = (0.5, 0.1)
"""Only two, since each chunk is searched in its turn."""
_BODY_SHARE = 0.95
"""Of what a loop's own operands and outputs leave. The rest is for values that outlive it."""
_MOST_TILES_IN_FREE_BYTES = 32
_MOST_MISSES = 2
"""The tilings in a row that may gain nothing."""
_LEAST_GAIN = 0.01
_LEANEST_WITHIN = 0.06


def check_policy(policy: Policy) -> None:
    if policy not in POLICIES:
        raise ValueError(f"The policy {policy!r} is not one of {', '.join(POLICIES)}.")


class Limits(NamedTuple):
    free_bytes: int
    """On the device, beside the graph's given bytes."""
    host_bytes: int


class Tiling(NamedTuple):
    most_bytes: int
    loop_bytes: int | None
    """The most that a loop may read and write. None unrolls the tiles."""


class Planner:
    """It remembers the graphs that it has written, so that planning again is quick."""

    def __init__(self, hardware: Hardware, policy: Policy, host_bytes: int) -> None:
        self.hardware = replace(hardware, launch_seconds=hardware.kernel_seconds)
        self.workspaces: Mapping[Hashable, Sequence[int]] = {}
        """Of the algorithms of each convolution that has been compiled."""
        self._policy, self._recomputes = policy, policy in ("auto", "recompute")
        self._host_bytes = host_bytes if policy in ("auto", "offload") else 0
        self._pairs, self._remat_scans = cache(scan_pairs), cache(remat_scans)
        self._tiled, self._groups = cache(_tiled), cache(_groups)
        self._plan_body = cache(self._plan)

    def learn(self, workspaces: Mapping[Hashable, Sequence[int]]) -> None:
        """Replaces all that it knows of convolutions."""
        self.workspaces = workspaces
        self._plan_body.cache_clear()

    def plan(self, graph: Graph, free_bytes: int, *, thorough: bool = True) -> Candidate | None:
        """Without `thorough`, the first that fits."""
        return self._plan(graph, Limits(free_bytes, self._host_bytes), thorough)

    def unchanged(self, graph: Graph) -> Candidate:
        graph, groups = self._groups(graph)
        bodies = {op: list(map(self.unchanged, own)) for op in graph.ops if (own := bodies_of(op))}
        costs = estimate(graph, groups, self.hardware, bodies)
        costs = with_algorithms(graph, costs, self.workspaces).costs
        return Candidate(graph, groups, costs, 0, bodies, is_unchanged=True)

    def leanest(self, graph: Graph) -> Candidate:
        """It depends on no budget, so a budget that it fits always works."""
        leanest = self.unchanged(graph)
        low, given = 0, graph.given_bytes
        while leanest.peak_bytes - low > _LEANEST_WITHIN * (given + leanest.peak_bytes):
            middle = (low + leanest.peak_bytes) // 2
            if found := self.plan(graph, middle, thorough=False):
                leanest = found
            else:
                low = middle + 1
        return replace(leanest, free_bytes=leanest.peak_bytes)

    def _plan(self, graph: Graph, limits: Limits, thorough: bool) -> Candidate | None:
        unchanged = self.unchanged(graph)
        if unchanged.peak_bytes <= limits.free_bytes:
            return replace(unchanged, free_bytes=limits.free_bytes)
        if self._policy == "none" or limits.free_bytes <= 0:
            return None
        good_enough = unchanged.seconds * (1 + _LEAST_GAIN) if thorough else math.inf
        best, tried, misses = None, set[Graph](), 0
        for tiling in self._tilings(limits.free_bytes):
            if self._least_bytes(self._tiled(graph, tiling)) > limits.free_bytes:
                continue
            before, count = best, len(tried)
            for rewritten in self._with_leaner_scans(graph, limits):
                if (tiled := self._tiled(rewritten, tiling)) in tried:
                    continue
                tried.add(tiled)
                to_beat = best.seconds * (1 - _LEAST_GAIN) if best else math.inf
                best = self._schedule(tiled, limits, to_beat, thorough=False) or best
                if best and best.seconds <= good_enough:
                    break
            if best and len(tried) > count:
                misses = misses + 1 if best is before else 0
            if best and (best.seconds <= good_enough or misses == _MOST_MISSES):
                break
        if best and thorough:
            return self._schedule(best.graph, limits, best.seconds, thorough=True) or best
        return best

    def _tilings(self, free_bytes: int) -> Iterator[Tiling | None]:
        """Their limits are powers of two, so that nearby budgets share their tiled graphs."""
        yield None
        least = max(free_bytes // _MOST_TILES_IN_FREE_BYTES, self.hardware.least_piece_bytes)
        limit = 1 << (max(free_bytes, least).bit_length() - 1)
        while limit >= least:
            yield Tiling(limit, _rounded_down(free_bytes))
            yield Tiling(limit, None)
            limit //= 2

    def _with_leaner_scans(self, graph: Graph, limits: Limits) -> Iterator[Graph]:
        yield graph
        pairs = self._pairs(graph)
        # A body's values have no shardings, which their copies would need.
        host_bytes = 0 if graph.mesh else limits.host_bytes
        for pair in pairs:
            # No way to save residuals helps a body that doesn't fit by itself.
            free_bytes = int(limits.free_bytes / graph.share_on_device(pair.backward.op))
            body_limits = Limits(_rounded_down(free_bytes), host_bytes)
            if not self._plan_body(pair.backward.body, body_limits, False):
                return
        total = sum(pair.residual_bytes for pair in pairs)
        for share, offloadable in product(_STACK_SHARES if pairs else (), (0, host_bytes)):
            choices = []
            for pair in pairs:
                own = pair.residual_bytes / total
                choices.append(
                    choose_checkpoints(
                        pair,
                        int(own * share * limits.free_bytes),
                        self.hardware,
                        recompute=self._recomputes,
                        nest=share in _NESTING_SHARES,
                        host_bytes=int(own * offloadable),
                    )
                )
            yield self._remat_scans(graph, tuple(filter(None, choices)))

    def _least_bytes(self, graph: Graph) -> int:
        """What the largest group reads and writes, apart from the stacks that scans can shed."""
        graph, groups = self._groups(graph)
        stacks = {value for pair in self._pairs(graph) for value in pair.residuals}
        return max((own_bytes(graph, group, stacks) for group in groups), default=0)

    def _schedule(
        self, graph: Graph, limits: Limits, to_beat: float, *, thorough: bool
    ) -> Candidate | None:
        """Plans the bodies, and then keeps, recomputes or offloads each of the graph's values."""
        if not self._recomputes and any(saving.recomputed_ops for saving in graph.savings):
            return None
        graph, groups = self._groups(graph)
        if any(own_bytes(graph, group) > limits.free_bytes for group in groups):
            return None
        bodies = {}
        for group in groups:
            if bodies_of(group.ops[-1]):
                bodies[group.ops[-1]] = self._plan_bodies(graph, group, limits, thorough)
        costs = estimate(graph, groups, self.hardware, bodies)
        algorithms = with_algorithms(graph, costs, self.workspaces)
        start = Candidate(graph, groups, algorithms.costs, limits.free_bytes, bodies)
        host_bytes = max(0, limits.host_bytes - start.offloaded_bytes)
        tries = heuristics_for(len(groups), self._recomputes, host_bytes, thorough=thorough)
        return fastest_schedule(start, algorithms, tries, to_beat)

    def _plan_bodies(
        self, graph: Graph, group: Stage, limits: Limits, thorough: bool
    ) -> list[Candidate]:
        """One that can't fit stays as it is."""
        op, left = group.ops[-1], limits.free_bytes - own_bytes(graph, group)
        # Slots are numbered within a graph, so the scans of only one level may use them.
        has_slots = any(saving.how == "offload" and saving.size for saving in graph.savings)
        own = Limits(
            _rounded_down(int(_BODY_SHARE * left / graph.share_on_device(op))),
            0 if graph.mesh or has_slots else limits.host_bytes,
        )
        planned = []
        for body in bodies_of(op):
            found = self._plan_body(body, own, thorough) if body.holds_only_arrays else None
            planned.append(found or self.unchanged(body))
        return planned


def _rounded_down(size: int) -> int:
    """To its four leading bits, so that a body is planned only once for nearly the same size."""
    dropped = max(0, size.bit_length() - 4)
    return size >> dropped << dropped


def _tiled(graph: Graph, tiling: Tiling | None) -> Graph:
    if not tiling or max(graph.sizes, default=0) <= tiling.most_bytes:
        return graph
    opened = open_branches(graph, tiling.most_bytes)
    if tiling.loop_bytes is None:
        tiled = unroll_tiles(opened, tiling.most_bytes)
    else:
        tiled = tile_in_loops(opened, tiling.most_bytes, tiling.loop_bytes)
    return graph if tiled is opened else tiled


def _groups(graph: Graph) -> tuple[Graph, list[Stage]]:
    graph, groups = group_into_nodes(graph)
    return graph, order_for_memory(graph, groups)
