"""Looks for the replicas, microbatches and cuts that give the shortest step.

A pipeline of m microbatches takes the sum of its stages' times, m - 1 times that of the slowest,
and the slowest ending. What a stage costs depends on how many follow it, and not on how many come
before. So a sweep adds stages from the last layer backwards, and meets every number of stages on
its way. One kind of sweep fills each stage up to a limit on its time, for many limits at once. The
other keeps every start that no other start beats, which is exact, and is for short chains.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .cluster import Cluster
from .prices import Ints, Means, Price, Pricer, Shape, Sized
from .tables import Floats, Tables

_KEPT = 5
_MOST_LAYERS_TRIED_ALL = 64
_MOST_STARTS = 1024
_FINE_LIMITS = 1.015 ** np.arange(32)
_COARSE_LIMITS = 16
_PROBES = 16
# A batch with many divisors has thousands of shapes. The likeliest come first.
_PATIENCE = 4000
_LEAST_MEMORY_WITHIN = 0.005
_BOUNDLESS = 2**62


class Wanted(NamedTuple):
    """What the user has fixed."""

    stages: int | None = None
    replicas: int | None = None
    microbatches: int | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    shape: Shape
    cuts: tuple[int, ...]
    """The first layer of each stage, and then the number of layers."""
    seconds: float
    pricer: Pricer

    @property
    def stages(self) -> int:
        return len(self.cuts) - 1

    @cached_property
    def prices(self) -> list[Price]:
        return prices_of(self.pricer, self.cuts)


def prices_of(pricer: Pricer, cuts: Sequence[int]) -> list[Price]:
    spans = zip(cuts, cuts[1:], range(len(cuts) - 1, 0, -1), strict=False)
    priced = (pricer.price(np.array([first]), np.array([stop]), d) for first, stop, d in spans)
    return [Price(*(field.item() for field in price)) for price in priced]


class _Starts(NamedTuple):
    """Some ways to make the last stages."""

    first: Ints
    total: Floats
    slowest: Floats
    ending: Floats
    limit: Floats
    parent: Ints

    def only(self, rows: Any) -> "_Starts":
        return _Starts(*(field[rows] for field in self))


_Extend = Callable[[Pricer, _Starts, int, int], tuple[Ints, Ints]]


class Search:
    def __init__(
        self, tables: Tables, cluster: Cluster, batch_size: int, least_examples: int, wanted: Wanted
    ) -> None:
        self._cluster, self._batch_size, self._wanted = cluster, batch_size, wanted
        self._layers, self._sized = len(tables), cache(partial(Sized, tables))
        self._stages_tried = 0
        self.shapes = [
            shape
            for shape in _shapes(cluster, batch_size, wanted)
            if self._most_stages(shape) >= (wanted.stages or 1)
            and (wanted.microbatches or batch_size // shape.parts >= least_examples)
        ]

    def pricer(self, shape: Shape, means: Means) -> Pricer:
        return Pricer(self._sized(self._batch_size // shape.parts), self._cluster, shape, means)

    def unpipelined(self, shape: Shape, means: Means) -> Candidate:
        pricer, cuts = self.pricer(shape, means), (0, self._layers)
        (price,) = prices_of(pricer, cuts)
        return Candidate(shape, cuts, shape.microbatches * price.seconds + price.ending, pricer)

    def alone(self) -> Candidate:
        """On one device with unlimited memory."""
        return self.unpipelined(Shape(1, 1, 1), Means(_BOUNDLESS, "none", False))

    def best(self, means: Means) -> list[Candidate]:
        """The fastest, and then those with other replicas or with far fewer or more stages."""
        found: dict[tuple[int, int], Candidate] = {}

        def ranked() -> list[Candidate]:
            return sorted(found.values(), key=_rank)[:_KEPT]

        def bound() -> float:
            return leaders[-1].seconds if len(leaders := ranked()) == _KEPT else math.inf

        pricers = sorted((self.pricer(shape, means) for shape in self.shapes), key=self._guess)
        for extend in (_filling, _every_way)[: 1 + (self._layers <= _MOST_LAYERS_TRIED_ALL)]:
            self._stages_tried = 0
            for pricer in pricers:
                if self._hope(pricer) > bound() or self._stages_tried > _PATIENCE:
                    continue
                for candidate in self._sweep(pricer, extend, bound()):
                    key = candidate.shape.replicas, candidate.stages.bit_length()
                    found[key] = min(found.get(key, candidate), candidate, key=_rank)
        return ranked()

    def leanest(self, means: Means) -> tuple[int, Candidate]:
        """About the least memory with which any fits, and one that does."""

        def fitting(shape: Shape, budget: int) -> Candidate | None:
            pricer = self.pricer(shape, replace(means, budget=budget))
            return next(self._sweep(pricer, _filling, math.inf, has_limits=False), None)

        def need(candidate: Candidate) -> int:
            return math.ceil(max(price.least for price in candidate.prices)) + 1

        # Any other number of microbatches holds as much for gradients, and more for examples.
        most = {shape.replicas: shape.microbatches for shape in sorted(self.shapes)}
        shapes = [s for s in self.shapes if s.microbatches == most[s.replicas] or s.parts == 1]
        high, best = _BOUNDLESS, None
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
        return min(
            shape.most_stages(self._cluster), self._layers, self._wanted.stages or _BOUNDLESS
        )

    def _hope(self, pricer: Pricer) -> float:
        """No step of that shape is shorter."""
        stages = self._most_stages(pricer.shape)
        turns = 1 + (pricer.shape.microbatches - 1) / stages
        return turns * pricer.sized.computing[-1] + pricer.least_ending(stages)

    def _guess(self, pricer: Pricer) -> tuple[float, float]:
        """From one stage of the longest pipeline, in its middle and at the end of a node."""
        stages, in_node = (
            self._most_stages(pricer.shape),
            pricer.shape.stages_in_node(self._cluster),
        )
        length, depth = self._layers // stages, min(stages, in_node * (stages // 2 // in_node + 1))
        first = np.array([(self._layers - length) // 2])
        price = pricer.price(first, first + length, depth)
        turns = stages + pricer.shape.microbatches - 1
        return (turns * price.seconds + price.ending).item(), self._hope(pricer)

    def _sweep(
        self, pricer: Pricer, extend: _Extend, bound: float, *, has_limits: bool = True
    ) -> Iterator[Candidate]:
        """The best that it finds under the bound, for each number of stages."""
        most, computing = self._most_stages(pricer.shape), pricer.sized.computing
        limits = np.array([math.inf])
        if extend is _filling and has_limits:
            fine = computing[-1] / most * _FINE_LIMITS
            limits = np.r_[fine, np.geomspace(fine[-1], 2 * computing[-1], _COARSE_LIMITS), limits]
        zeros = np.zeros(len(limits))
        everything = np.full(len(limits), self._layers)
        starts, history = (
            _Starts(everything, zeros, zeros, zeros, limits, everything),
            list[_Starts](),
        )
        for depth in range(1, most + 1):
            parent, first = extend(
                pricer, starts, depth, max(0, (self._wanted.stages or 0) - depth)
            )
            old, self._stages_tried = starts.only(parent), self._stages_tried + 1
            price = pricer.price(first, old.first, depth)
            slowest = np.maximum(old.slowest, price.seconds)
            ending = np.maximum(old.ending, price.ending)
            new = _Starts(first, old.total + price.seconds, slowest, ending, old.limit, parent)
            new = new.only(np.isfinite(new.total) & ((first == 0) | (depth < most)))
            pace = np.maximum(new.slowest, computing[new.first] / max(1, most - depth))
            hope = new.total + computing[new.first] + (pricer.shape.microbatches - 1) * pace
            hope += new.ending
            order = np.argsort(hope, kind="stable")
            order = order[hope[order] <= bound]
            for row in order[new.first[order] == 0][:1]:
                cuts = _cuts(new.parent[row], history, self._layers)
                yield Candidate(pricer.shape, cuts, float(hope[row]), pricer)
            starts = new.only(order[new.first[order] > 0])
            if extend is _every_way:
                starts = _unbeaten(starts)
            if not len(starts.first):
                return
            history.append(starts)


def _shapes(cluster: Cluster, batch_size: int, wanted: Wanted) -> Iterator[Shape]:
    def divisors(number: int, only: int | None = None) -> list[int]:
        low = [d for d in range(1, math.isqrt(number) + 1) if not number % d]
        return [d for d in sorted({*low, *(number // d for d in low)}) if only in (None, d)]

    in_node = cluster.devices_per_node
    for replicas in divisors(batch_size, wanted.replicas):
        widths = {min(replicas, width) for width in divisors(in_node)}
        for microbatches in divisors(batch_size // replicas, wanted.microbatches):
            yield from (Shape(replicas, microbatches, abreast) for abreast in sorted(widths))


def _rank(candidate: Candidate) -> tuple[float, int, int]:
    shape = candidate.shape
    return candidate.seconds, candidate.stages * shape.replicas, shape.microbatches


def _cuts(row: int, history: Sequence[_Starts], layers: int) -> tuple[int, ...]:
    cuts = [0]
    for starts in reversed(history):
        cuts.append(int(starts.first[row]))
        row = starts.parent[row]
    return (*cuts, layers)


def _filling(pricer: Pricer, starts: _Starts, depth: int, lowest: int) -> tuple[Ints, Ints]:
    """The longest stage that fits within each limit. Each round probes between two bounds."""
    stop, limit = starts.first[:, None], starts.limit[:, None]
    computing = pricer.sized.computing
    low = np.maximum(lowest, np.searchsorted(computing, computing[starts.first] - starts.limit))
    good = starts.first.copy()
    while (low < good).any():
        stride = np.maximum(1, -(-(good - low) // _PROBES))
        probes = np.minimum(low[:, None] + stride[:, None] * np.arange(_PROBES), stop - 1)
        seconds = pricer.price(probes, np.broadcast_to(stop, probes.shape), depth).seconds
        fits = np.isfinite(seconds) & (seconds <= limit) & (probes < good[:, None])
        good = np.where(fits, probes, good[:, None]).min(1)
        low = np.where(probes < good[:, None], probes + 1, low[:, None]).max(1)
    rows = np.flatnonzero(good < starts.first)
    return rows, good[rows]


def _every_way(pricer: Pricer, starts: _Starts, depth: int, lowest: int) -> tuple[Ints, Ints]:
    firsts = np.arange(starts.first.max())
    rows, first = np.nonzero((firsts >= lowest) & (firsts < starts.first[:, None]))
    return rows, first


def _unbeaten(starts: _Starts) -> _Starts:
    """They come with the most hopeful first, so only an earlier one can beat one."""
    starts = starts.only(slice(4 * _MOST_STARTS))
    is_kept = np.ones(len(starts.first), bool)
    for first in np.unique(starts.first):
        rows = np.flatnonzero(starts.first == first)
        beats = np.tri(len(rows), k=-1, dtype=bool)
        for field in (starts.total, starts.slowest, starts.ending):
            beats &= field[rows] <= field[rows, None]
        is_kept[rows] = ~beats.any(1)
    return starts.only(np.flatnonzero(is_kept)[:_MOST_STARTS])
