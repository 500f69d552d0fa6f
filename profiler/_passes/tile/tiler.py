"""Puts the operations on large values in loops over tiles, so that those values never exist whole.

`grouping` says which operations share a loop. What is small enough, or is needed whole, leaves the
loop as an output. A later loop that reads a large value recomputes its tiles from such outputs.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ... import _jax
from ..._ir import (
    CHEAP,
    LIBRARY_CALLS,
    LOOPS,
    Builder,
    Graph,
    Op,
    Saving,
    Value,
    compares_values,
    fuses_operands,
    once_per_graph,
)
from ..fuse import fusion_groups
from .axes import Cuts, cuts_of_intermediates
from .clones import with_clones, with_crosswise_clones
from .grouping import group_into_loops
from .loop import TileLoop

_MOST_REPEATS = 1.5
"""How often, on average, an operation in a loop may be recomputed in later loops."""
_TILES_IN_LIMIT = 2
"""About so many tiles are live at once in a loop."""
_SHARE_FOR_TILES = 0.8


class LoopOptions(NamedTuple):
    most_bytes: int
    """A larger value is tiled."""
    is_wide: bool = False
    """Whether a tile may pass through small products, and the program's own loops and branches."""
    fuses_reductions: bool = True


def tile_in_loops(graph: Graph, options: LoopOptions, loop_bytes: float) -> Graph:
    """Returns the same graph if no value can be tiled. Also if the chain is so long that its last
    loops would recompute too much, or read and write over `loop_bytes`."""
    source, loops = graph, _loops(graph, options)
    crosswise = with_crosswise_clones(graph, options.most_bytes)
    if crosswise is not graph and (other := _loops(crosswise, options)):
        source, loops = crosswise, other
    if loops and loops.repeats and not options.is_wide:
        cloned = with_clones(source, options.most_bytes)
        if (other := _loops(cloned, options)) and other.passes < loops.passes:
            source, loops = cloned, other
    if not loops or any(need.held_bytes >= loop_bytes for need in loops.needs.values()):
        return graph
    counts = {}
    for loop, need in loops.needs.items():
        least = need.live_bytes / (_SHARE_FOR_TILES * (loop_bytes - need.held_bytes))
        counts[loop] = loop.count_for(options.most_bytes // _TILES_IN_LIMIT, math.ceil(least))
    return _written(source, options, _matched_for_comparisons(counts)) or graph


def _matched_for_comparisons(counts: dict[TileLoop, int]) -> tuple[int, ...]:
    """Gives a loop that compares values as many tiles as the loops that share its work. Tiles of
    one shape round alike, so ties stay ties when they are recomputed."""
    for loop in counts:
        if any(map(compares_values, loop.rules)):
            heavy = {op for op in loop.rules if op.name not in CHEAP}
            sharing = [other for other in counts if not heavy.isdisjoint(other.rules)]
            counts |= dict.fromkeys(sharing, max((counts[other] for other in sharing), default=0))
    return tuple(counts.values())


def ops_in_loops(graph: Graph, options: LoopOptions) -> frozenset[Op]:
    """The operations that tile loops would take in, however much memory those loops need."""
    loops = _loops(graph, options)
    return frozenset(op for loop in (loops.needs if loops else ()) for op in loop.rules)


class _Need(NamedTuple):
    held_bytes: int
    """What a loop reads and writes."""
    live_bytes: int
    """The peak of the loop's body, if it ran as one tile."""


class _Loops(NamedTuple):
    steps: list[Op | TileLoop]
    savings: list[Saving]
    needs: dict[TileLoop, _Need]

    @property
    def repeats(self) -> bool:
        return any(saving.recomputed_ops for saving in self.savings)

    @property
    def passes(self) -> int:
        return sum(op.name not in CHEAP for loop in self.needs for op in loop.rules)


@once_per_graph
def _loops(graph: Graph, options: LoopOptions) -> _Loops | None:
    most_bytes, is_wide, _ = options
    narrow = _loops(graph, options._replace(is_wide=False)) if is_wide else None
    is_enough = narrow and not narrow.repeats
    if is_enough and all(op.name not in LOOPS for op in graph.ops):
        return None
    cuts = cuts_of_intermediates(graph, most_bytes, 1, is_wide)
    if not cuts.ops or (is_enough and all(op.name not in LOOPS for op in cuts.ops)):
        return None
    tiler, steps, needs = _Tiler(graph, cuts, options), list[Op | TileLoop](), {}
    most_repeats = _MOST_REPEATS * sum(op.name not in CHEAP for op in cuts.ops)
    for item in group_into_loops(graph, cuts.ops, is_wide):
        if isinstance(item, Op):
            steps.append(item)
        elif not (loop := tiler.loop_for(item)):
            steps += item
        elif tiler.repeats > most_repeats:
            return None
        else:
            # The originals that only make tiled values end up as dead code.
            steps += [loop, *(op for op in item if op not in loop.sinks)]
            needs[loop] = tiler.need_of(loop)
    distinct = sum(op.name not in CHEAP for op in tiler.looped)
    if not tiler.looped or tiler.repeats > _MOST_REPEATS * distinct:
        return None
    return _Loops(steps, tiler.savings, needs)


@once_per_graph
def _written(graph: Graph, options: LoopOptions, counts: tuple[int, ...]) -> Graph | None:
    loops = _loops(graph, options)
    assert loops
    builder, count_of = Builder(graph), dict(zip(loops.needs, counts, strict=True))
    if not all(loop.shrinks(count, options.most_bytes) for loop, count in count_of.items()):
        return None
    try:
        for step in loops.steps:
            if isinstance(step, Op):
                builder.ops.append(step)
            else:
                run = partial(step.run, count_of[step])
                builder.define(run, step.inputs, step.outputs, step.main.origins)
    except _jax.ShardingTypeError:
        return None
    return builder.finish(replace(graph, savings=(*graph.savings, *loops.savings)))


class _Tiler:
    def __init__(self, graph: Graph, cuts: Cuts, options: LoopOptions) -> None:
        self._old, self._cuts, self._most_bytes = graph, cuts.ops, options.most_bytes
        self._position = {op: position for position, op in enumerate(graph.ops)}
        self._makers = graph.makers
        self._readers: dict[Value, set[Op]] = defaultdict(set)
        for op in graph.ops:
            for value in op.inputs:
                self._readers[value].add(op)
        groups = fusion_groups(graph)[1]
        self._materialised = {value for group in groups for value in group.writes}
        for op in graph.ops:
            if op.name not in LIBRARY_CALLS and not fuses_operands(op, options.fuses_reductions):
                self._materialised.update(op.inputs)
        self._whole = cuts.whole
        self._tiled: set[Value] = set()
        """The values that exist only as tiles."""
        self.looped: set[Op] = set()
        self.savings: list[Saving] = []
        self.repeats = 0

    def loop_for(self, ops: list[Op]) -> TileLoop | None:
        """The loop for these operations, if it has outputs. Call it for the loops in their
        order."""
        graph, members = self._old, set(ops)
        sinks = self._mark_tiled(ops)
        body = self._with_sources(sinks, members)
        # What the loop computes anyway isn't computed again after it.
        for op in members.intersection(body).difference(sinks):
            is_read_later = any(not self._readers[v].issubset(body) for v in op.outputs)
            is_stored = not self._is_fused(op) and self._tiled.isdisjoint(op.outputs)
            if is_stored and (is_read_later or not self._whole.isdisjoint(op.outputs)):
                sinks.append(op)
        if not sinks:
            return None

        sinks.sort(key=self._position.__getitem__)
        for op in body:
            is_again = op in self.looped and op.name not in CHEAP
            if is_again:
                self.repeats += 1
                self.savings.append(Saving("recompute", 0, op, recomputed_ops=1))
            elif op.name not in CHEAP:
                inside = self._tiled.intersection(op.outputs) if op in sinks else op.outputs
                self.savings += [Saving("tile", graph.bytes_of(inside), op)] if inside else []
        self.looped.update(body)
        outputs = [value for op in sinks for value in self._leaving(op)]
        return TileLoop(graph, {op: self._cuts[op].rule for op in body}, outputs)

    def need_of(self, loop: TileLoop) -> _Need:
        graph, stored = self._old, self._materialised
        held = sum(
            graph.new_bytes[value] for value in stored.intersection(loop.inputs + loop.outputs)
        )
        live, size, peak = set[Value](), 0, 0
        for op in reversed(list(loop.rules)):
            places = (*loop.rules[op].reads(op), *loop.rules[op].writes(op))
            new = {value for value, axis in places if axis is not None and value in stored} - live
            size += graph.bytes_of(new)
            live, peak = live | new, max(peak, size)
            dead = list(live.intersection(op.outputs))
            dead += [value for value in new if self._makers.get(value) not in loop.rules]
            size -= graph.bytes_of(dead)
            live.difference_update(dead)
        return _Need(held, peak)

    def _mark_tiled(self, ops: list[Op]) -> list[Op]:
        """Notes the values that exist only as tiles. Returns the sinks: the operations that touch
        such a value, and have an output that leaves the loop."""
        sinks, members, sizes = [], set(ops), self._old.sizes
        for op in ops:
            if self._is_fused(op):
                continue
            along = {v for v, axis in self._cuts[op].rule.writes(op) if axis is not None}
            along -= self._whole
            if self._old.bytes_of(along) > self._most_bytes:
                # A loop isn't run again for a small part of its carry.
                least = self._most_bytes / len(along) if op.name in LOOPS else 0
                self._tiled.update(value for value in along if sizes[value] >= least)
            if not self._tiled.isdisjoint(op.inputs + op.outputs):
                self._tiled.update(value for value in along if self._readers[value] <= members)
                sinks += [op] if self._leaving(op) else []
        return sinks

    def _leaving(self, op: Op) -> list[Value]:
        return [v for v in op.outputs if v in self._old.read_values and v not in self._tiled]

    def _with_sources(self, sinks: list[Op], members: set[Op]) -> list[Op]:
        """The sinks and all that the loop computes for them, in the program's order."""
        body, waiting = set(sinks), list(sinks)
        while waiting:
            op = waiting.pop()
            for value, axis in self._cuts[op].rule.reads(op):
                maker = self._makers.get(value)
                if axis is None or maker is None or maker in body or maker not in self._cuts:
                    continue
                is_along = (value, axis) in self._cuts[maker].rule.writes(maker)
                if is_along and (value in self._tiled or self._is_fused(maker) or maker in members):
                    body.add(maker)
                    waiting.append(maker)
        return sorted(body, key=self._position.__getitem__)

    def _is_fused(self, op: Op) -> bool:
        """Whether it is cheap work on whole values, whose result XLA wouldn't store anyway."""
        is_stored = not self._materialised.isdisjoint(op.outputs)
        return op.name in CHEAP and not is_stored and self._tiled.isdisjoint(op.inputs)
