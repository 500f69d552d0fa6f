"""Looks for the replicas, microbatches and cuts that give the shortest step.

A pipeline of m microbatches takes the sum of its stages' times, m - 1 times that of the slowest,
and the slowest ending. What a stage costs depends on how many follow it, and not on how many come
before. So a sweep adds stages from the last layer backwards, and meets every number of stages on
its way. One kind of sweep fills each stage up to a limit on its time, for many limits at once. The
other keeps the Pareto front of all suffixes, which is exact, and is for short chains.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .description import Cluster
from .prices import Ints, MemoryOptions, Price, RunningSums, Shape, StageCosts
from .tables import Floats, Tables

_KEPT = 5
_MOST_LAYERS_TRIED_ALL = 64
_MOST_SUFFIXES = 1024
_FINE_LIMITS = 1.015 ** np.arange(32)
_COARSE_LIMITS = 16
_PROBES = 16
# A batch with many divisors has thousands of shapes. The likeliest come first.
_PATIENCE = 4000
_LEAST_MEMORY_WITHIN = 0.005
_UNLIMITED = 2**62


class FixedCounts(NamedTuple):
    """The numbers that the user has fixed."""

    stages: int | None = None
    replicas: int | None = None
    microbatches: int | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    shape: Shape
    cuts: tuple[int, ...]
    """The first layer of each stage, and then the number of layers."""
    seconds: float
    costs: StageCosts

    @property
    def stages(self) -> int:
        return len(self.cuts) - 1

    @cached_property
    def prices(self) -> list[Price]:
        return prices_of(self.costs, self.cuts)


def prices_of(costs: StageCosts, cuts: Sequence[int]) -> list[Price]:
    spans = zip(cuts, cuts[1:], range(len(cuts) - 1, 0, -1), strict=False)
    priced = (costs.price(np.array([first]), np.array([stop]), d) for first, stop, d in spans)
    return [Price(*(field.item() for field in price)) for price in priced]


class _Suffixes(NamedTuple):
    """Candidates for the pipeline's last stages, one in each row."""

    first: Ints
    total: Floats
    slowest: Floats
    ending: Floats
    limit: Floats
    parent: Ints

    def only(self, rows: Any) -> "_Suffixes":
        return _Suffixes(*(field[rows] for field in self))


_Extend = Callable[[StageCosts, _Suffixes, int, int], tuple[Ints, Ints]]


class Search:
    def __init__(
        self,
        tables: Tables,
        cluster: Cluster,
        batch_size: int,
        least_examples: int,
        fixed: FixedCounts,
    ) -> None:
        self._cluster, self._batch_size, self._fixed = cluster, batch_size, fixed
        self._layers, self._running = len(tables), cache(partial(RunningSums, tables))
        self._stages_tried = 0
        self.shapes = [
            shape
            for shape in _shapes(cluster, batch_size, fixed)
            if self._most_stages(shape) >= (fixed.stages or 1)
            and (fixed.microbatches or batch_size // shape.parts >= least_examples)
        ]

    def costs(self, shape: Shape, options: MemoryOptions) -> StageCosts:
        return StageCosts(
            self._running(self._batch_size // shape.parts), self._cluster, shape, options
        )

    def unpipelined(self, shape: Shape, options: MemoryOptions) -> Candidate:
        costs, cuts = self.costs(shape, options), (0, self._layers)
        (price,) = prices_of(costs, cuts)
        return Candidate(shape, cuts, shape.microbatches * price.seconds + price.ending, costs)

    def alone(self) -> Candidate:
        """The step on one device with unlimited memory."""
        return self.unpipelined(Shape(1, 1, 1), MemoryOptions(_UNLIMITED, "none", False))

    def best(self, options: MemoryOptions) -> list[Candidate]:
        """The fastest, and then those with other replicas or with far fewer or more stages."""
        found: dict[tuple[int, int], Candidate] = {}

        def ranked() -> list[Candidate]:
            return sorted(found.values(), key=_rank)[:_KEPT]

        def bound() -> float:
            return leaders[-1].seconds if len(leaders := ranked()) == _KEPT else math.inf

        all_costs = sorted((self.costs(shape, options) for shape in self.shapes), key=self._guess)
        for extend in (_longest_stages, _all_cuts)[: 1 + (self._layers <= _MOST_LAYERS_TRIED_ALL)]:
            self._stages_tried = 0
            for costs in all_costs:
                if self._lower_bound(costs) > bound() or self._stages_tried > _PATIENCE:
                    continue
                for candidate in self._sweep(costs, extend, bound()):
                    key = candidate.shape.replicas, candidate.stages.bit_length()
                    found[key] = min(found.get(key, candidate), candidate, key=_rank)
        return ranked()

    def leanest(self, options: MemoryOptions) -> tuple[int, Candidate]:
        """Bisects for the least memory in which any split fits, and returns it with that split."""

        def fitting(shape: Shape, budget: int) -> Candidate | None:
            costs = self.costs(shape, replace(options, budget=budget))
            return next(self._sweep(costs, _longest_stages, math.inf, has_limits=False), None)

        def need(candidate: Candidate) -> int:
            return math.ceil(max(price.least for price in candidate.prices)) + 1

        # Any other number of microbatches holds as much for gradients, and more for examples.
        most = {shape.replicas: shape.microbatches for shape in sorted(self.shapes)}
        shapes = [s for s in self.shapes if s.microbatches == most[s.replicas] or s.parts == 1]
        high, best = _UNLIMITED, None
        for shape in shapes:
            low, trial = 0, int((1 - _LEAST_MEMORY_WITHIN) * high)
            while high - low > 1 + 2 * _LEAST_MEMORY_WITHIN * high:
                if candidate := fitting(shape, trial):
                    high, best = min(trial, need(candidate)), candidate
                else:
                    low = trial
                trial = (low + high) // 2
        assert best
        return high, best

    def _most_stages(self, shape: Shape) -> int:
        return min(shape.most_stages(self._cluster), self._layers, self._fixed.stages or _UNLIMITED)

    def _lower_bound(self, costs: StageCosts) -> float:
        """No step of that shape is shorter."""
        stages = self._most_stages(costs.shape)
        turns = 1 + (costs.shape.microbatches - 1) / stages
        return turns * costs.running.computing[-1] + costs.least_ending(stages)

    def _guess(self, costs: StageCosts) -> tuple[float, float]:
        """Guesses a shape's time from a middle stage of its longest pipeline, at a node's end."""
        stages, in_node = (
            self._most_stages(costs.shape),
            costs.shape.stages_in_node(self._cluster),
        )
        length, depth = self._layers // stages, min(stages, in_node * (stages // 2 // in_node + 1))
        first = np.array([(self._layers - length) // 2])
        price = costs.price(first, first + length, depth)
        turns = stages + costs.shape.microbatches - 1
        return (turns * price.seconds + price.ending).item(), self._lower_bound(costs)

    def _sweep(
        self, costs: StageCosts, extend: _Extend, bound: float, *, has_limits: bool = True
    ) -> Iterator[Candidate]:
        """Yields the fastest candidate under the bound, for each number of stages."""
        most, computing = self._most_stages(costs.shape), costs.running.computing
        limits = np.array([math.inf])
        if extend is _longest_stages and has_limits:
            fine = computing[-1] / most * _FINE_LIMITS
            limits = np.r_[fine, np.geomspace(fine[-1], 2 * computing[-1], _COARSE_LIMITS), limits]
        zeros = np.zeros(len(limits))
        everything = np.full(len(limits), self._layers)
        suffixes, history = (
            _Suffixes(everything, zeros, zeros, zeros, limits, everything),
            list[_Suffixes](),
        )
        for depth in range(1, most + 1):
            parent, first = extend(
                costs, suffixes, depth, max(0, (self._fixed.stages or 0) - depth)
            )
            old, self._stages_tried = suffixes.only(parent), self._stages_tried + 1
            price = costs.price(first, old.first, depth)
            slowest = np.maximum(old.slowest, price.seconds)
            ending = np.maximum(old.ending, price.ending)
            new = _Suffixes(first, old.total + price.seconds, slowest, ending, old.limit, parent)
            new = new.only(np.isfinite(new.total) & ((first == 0) | (depth < most)))
            pace = np.maximum(new.slowest, computing[new.first] / max(1, most - depth))
            lower_bound = new.total + computing[new.first] + (costs.shape.microbatches - 1) * pace
            lower_bound += new.ending
            order = np.argsort(lower_bound, kind="stable")
            order = order[lower_bound[order] <= bound]
            for row in order[new.first[order] == 0][:1]:
                cuts = _cuts(new.parent[row], history, self._layers)
                yield Candidate(costs.shape, cuts, float(lower_bound[row]), costs)
            suffixes = new.only(order[new.first[order] > 0])
            if extend is _all_cuts:
                suffixes = _pareto_front(suffixes)
            if not len(suffixes.first):
                return
            history.append(suffixes)


def _shapes(cluster: Cluster, batch_size: int, fixed: FixedCounts) -> Iterator[Shape]:
    def divisors(number: int, only: int | None = None) -> list[int]:
        low = [d for d in range(1, math.isqrt(number) + 1) if not number % d]
        return [d for d in sorted({*low, *(number // d for d in low)}) if only in (None, d)]

    in_node = cluster.devices_per_node
    for replicas in divisors(batch_size, fixed.replicas):
        widths = {min(replicas, width) for width in divisors(in_node)}
        for microbatches in divisors(batch_size // replicas, fixed.microbatches):
            yield from (
                Shape(replicas, microbatches, replicas_in_node)
                for replicas_in_node in sorted(widths)
            )


def _rank(candidate: Candidate) -> tuple[float, int, int]:
    shape = candidate.shape
    return candidate.seconds, candidate.stages * shape.replicas, shape.microbatches


def _cuts(row: int, history: Sequence[_Suffixes], layers: int) -> tuple[int, ...]:
    cuts = [0]
    for suffixes in reversed(history):
        cuts.append(int(suffixes.first[row]))
        row = suffixes.parent[row]
    return (*cuts, layers)


def _longest_stages(
    costs: StageCosts, suffixes: _Suffixes, depth: int, lowest: int
) -> tuple[Ints, Ints]:
    """The longest stage that fits within each limit. Each round probes between two bounds."""
    stop, limit = suffixes.first[:, None], suffixes.limit[:, None]
    computing = costs.running.computing
    low = np.maximum(lowest, np.searchsorted(computing, computing[suffixes.first] - suffixes.limit))
    good = suffixes.first.copy()
    while (low < good).any():
        stride = np.maximum(1, -(-(good - low) // _PROBES))
        probes = np.minimum(low[:, None] + stride[:, None] * np.arange(_PROBES), stop - 1)
        seconds = costs.price(probes, np.broadcast_to(stop, probes.shape), depth).seconds
        fits = np.isfinite(seconds) & (seconds <= limit) & (probes < good[:, None])
        good = np.where(fits, probes, good[:, None]).min(1)
        low = np.where(probes < good[:, None], probes + 1, low[:, None]).max(1)
    rows = np.flatnonzero(good < suffixes.first)
    return rows, good[rows]


def _all_cuts(costs: StageCosts, suffixes: _Suffixes, depth: int, lowest: int) -> tuple[Ints, Ints]:
    firsts = np.arange(suffixes.first.max())
    rows, first = np.nonzero((firsts >= lowest) & (firsts < suffixes.first[:, None]))
    return rows, first


def _pareto_front(suffixes: _Suffixes) -> _Suffixes:
    """The rows are sorted by their lower bounds, so only an earlier one can dominate a row."""
    suffixes = suffixes.only(slice(4 * _MOST_SUFFIXES))
    is_kept = np.ones(len(suffixes.first), bool)
    for first in np.unique(suffixes.first):
        rows = np.flatnonzero(suffixes.first == first)
        beats = np.tri(len(rows), k=-1, dtype=bool)
        for field in (suffixes.total, suffixes.slowest, suffixes.ending):
            beats &= field[rows] <= field[rows, None]
        is_kept[rows] = ~beats.any(1)
    return suffixes.only(np.flatnonzero(is_kept)[:_MOST_SUFFIXES])
