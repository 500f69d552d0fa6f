"""Unrolls the operations on large values into tiles, so that those values never exist whole.

Each tile is a value like any other, which the planner can drop, make again or offload. A large
argument is fetched in slices, and a large result leaves in slices.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
from jax import lax

from ... import _jax
from ..._ir import (
    CHEAP,
    Builder,
    Graph,
    Op,
    Operand,
    Saving,
    Slice,
    Value,
    once_per_graph,
    plus_zero,
    region_in,
)
from .axes import Cuts, choose_cuts, cuts_of_intermediates
from .grouping import group_into_loops
from .rule import TilingRule, with_item

# A tile that is still too large is tiled again, along another axis.
_PASSES = 2
# Beyond this, only loops are tried.
_MOST_UNROLLED = 16


def unroll_tiles(graph: Graph, most_bytes: int, most_tiles: int, finer: int = 1) -> Graph:
    """Aims to leave no value over `most_bytes`, except arguments and results. Returns the same
    graph if that takes no tiles, or more than `most_tiles` over all operations."""
    cuts = cuts_of_intermediates(graph, most_bytes, finer, False)
    finest = max((cut.division.tiles for cut in cuts.ops.values()), default=0)
    is_worth_it = 0 < finest <= _MOST_UNROLLED and cuts.tiles <= most_tiles
    return _unrolled_intermediates(graph, most_bytes, finer) if is_worth_it else graph


@once_per_graph
def _unrolled_intermediates(graph: Graph, most_bytes: int, finer: int) -> Graph:
    return with_cuts(graph, cuts_of_intermediates(graph, most_bytes, finer, False))


def slice_arguments(graph: Graph, most_bytes: int, most_tiles: int) -> Graph:
    """As `unroll_tiles`, but large arguments and results are read and written in slices too.
    Returns the same graph if none would be."""
    if all(graph.sizes[value] <= most_bytes for value in (*graph.streamed, *graph.results)):
        return graph
    for _ in range(_PASSES):
        cuts = choose_cuts(graph, most_bytes)
        most_tiles -= cuts.tiles
        if most_tiles < 0 or not cuts.ops or not (graph.slices or cuts.arguments or cuts.assembled):
            break
        graph = with_cuts(graph, cuts)
    return graph


def with_cuts(graph: Graph, cuts: Cuts) -> Graph:
    savings = [
        Saving("tile", graph.bytes_of(op.outputs), op)
        for op in cuts.ops
        if op.name not in CHEAP and not op.tile and cuts.whole.isdisjoint(op.outputs)
    ]
    try:
        return _Unroller(replace(graph, savings=(*graph.savings, *savings)), cuts).graph()
    except _jax.ShardingTypeError:
        return graph


@dataclass
class _Tiles:
    axis: int
    values: dict[range, Value] = field(default_factory=dict)
    stop: int = 0
    """Where the tiles that have been made so far end."""

    def add(self, span: range, value: Value) -> None:
        self.values[span], self.stop = value, span.stop


class _Unroller:
    def __init__(self, graph: Graph, cuts: Cuts) -> None:
        self._old, self._cuts, self._builder = graph, cuts, Builder(graph)
        self._tiles: dict[Value, _Tiles] = {}
        self._joined: set[Value] = set()
        self._taken: dict[tuple[Value, int, range], Operand] = {}  # in the current loop
        self._traces: dict[Hashable, _jax.Jaxpr] = {}
        self._slices, self._totals = dict(graph.slices), set(graph.totals)

    def graph(self) -> Graph:
        old, builder = self._old, self._builder
        for argument, (axis, division) in self._cuts.arguments.items():
            self._tiles[argument] = tiles = _Tiles(axis)
            for span in division.spans(old.avals[argument].shape[axis]):
                tile = self._new_tile(argument, axis, span)
                tiles.add(span, tile)
                self._slices[tile] = Slice(argument, axis, span.start)
        fetched = frozenset(self._slices).difference(old.slices)

        results = [value for value in old.results if value not in self._cuts.assembled]
        aliases = {new: old.aliases[new] for new in results if new in old.aliases}
        for ops in group_into_loops(old, self._cuts.ops):
            if isinstance(ops, Op):
                builder.ops.append(ops)
            else:
                self._unroll_loop(ops)
            for op in [ops] if isinstance(ops, Op) else ops:
                for result in filter(self._cuts.assembled.__contains__, op.outputs):
                    results += self._leave_in_slices(op, result, aliases)
        arrays = {new: old.aliases.get(new, new) for new in self._cuts.assembled}
        return builder.finish(
            replace(
                old,
                results=tuple(results),
                aliases=aliases,
                returned=tuple(arrays.get(value, value) for value in old.returned),
                streamed=old.streamed | fetched,
                slices=self._slices,
                totals=frozenset(self._totals),
            )
        )

    def _unroll_loop(self, ops: list[Op]) -> None:
        """Adds one tile of each operation per round. One with a halo falls a round behind."""
        cuts = {op: self._cuts.ops[op] for op in ops}
        left = {op: division.spans(rule.length)[::-1] for op, (rule, division, _) in cuts.items()}
        totals: dict[Op, Operand] = {}
        for op, cut in cuts.items():
            self._tiles |= {v: _Tiles(axis) for v, axis in cut.rule.writes(op) if axis is not None}
        self._taken.clear()
        rounds = 0
        while any(left.values()):
            rounds += 1
            for op, (rule, division, _) in cuts.items():
                spans = left[op]
                while spans and spans[-1].start * division.tiles < rounds * rule.length:
                    if not self._is_ready(op, rule, spans[-1]):
                        break
                    first, span = len(self._builder.ops), spans.pop()
                    self._make_tile(op, rule, span, totals)
                    for made in self._builder.ops[first:]:
                        made.tile = op, span.start
        for op, (rule, division, _) in cuts.items():
            if rule.fold is lax.add and len(division.spans(rule.length)) == rule.length > 1:
                # XLA simplifies a sum of one term to that term, so -0 would stay -0.
                (totals[op],) = self._call(op, (plus_zero,), totals[op])
            if rule.finish:
                (totals[op],) = self._call(op, (rule.finish,), totals[op])
            if rule.totals:
                self._define(op, op.outputs[0], self._typed_as(op, op.outputs[0], totals[op]))
            else:
                self._join(op)

    def _is_ready(self, op: Op, rule: TilingRule, span: range) -> bool:
        """Whether all the tiles that this one reads have been made."""
        needs = zip(op.operands, rule.operands, rule.tile(span).spans, strict=True)
        for operand, axis, needed in needs:
            is_tiled = axis is not None and needed and self._lies_in_tiles(operand, axis)
            if is_tiled and needed.stop > self._tiles[operand].stop:  # type: ignore[index]
                return False
        return True

    def _make_tile(self, op: Op, rule: TilingRule, span: range, totals: dict[Op, Operand]) -> None:
        tile = rule.tile(span)
        operands = [
            x if axis is None else self._take(op, x, axis, needed)  # type: ignore[arg-type]
            for x, axis, needed in zip(op.operands, rule.operands, tile.spans, strict=True)
            if axis is None or needed
        ]
        if op in totals and not rule.fold:
            operands[0] = totals[op]
        outputs: Sequence[Operand]
        if rule.run:
            outputs = self._call(
                op, (rule.run, tile.static), self._builder.index(span.start), *operands
            )
        else:
            outputs = [self._new_tile(op.outputs[0], rule.outputs[0] or 0, span)]
            self._builder.ops.append(Op(op.equation, tuple(operands), tuple(outputs), op.callers))  # type: ignore[arg-type]

        if not rule.totals:
            for value, made in zip(op.outputs, outputs, strict=True):
                new = self._distinct(op, self._typed_as(op, value, made), operands)
                scale = self._old.avals[value].shape[self._tiles[value].axis] // rule.length
                self._tiles[value].add(range(span.start * scale, span.stop * scale), new)
                if value in self._totals:
                    self._totals.add(new)
            return
        if rule.fold and op in totals:
            outputs = self._call(op, (rule.fold,), totals[op], *outputs)
        totals[op] = total = self._distinct(op, outputs[0], operands)
        self._totals.add(total)

    def _take(self, op: Op, value: Value, axis: int, span: range) -> Operand:
        """Those rows of a value, joined from its tiles or sliced from the whole."""
        if (key := (value, axis, span)) in self._taken:
            return self._taken[key]
        if self._lies_in_tiles(value, axis):
            parts: list[Operand] = []
            for rows, tile in self._tiles[value].values.items():
                start, stop = max(rows.start, span.start), min(rows.stop, span.stop)
                if stop - start == len(rows):
                    parts.append(tile)
                elif start < stop:
                    parts += self._call(
                        op, (_rows, axis, start - rows.start, stop - rows.start), tile
                    )
            (taken,) = self._call(op, (_joined, axis), *parts)
        elif len(span) == self._builder.avals[value].shape[axis]:
            taken = value
        else:
            (taken,) = self._call(
                op, (_sliced, axis, len(span)), value, self._builder.index(span.start)
            )
        self._taken[key] = taken
        return taken

    def _lies_in_tiles(self, value: Operand, axis: int) -> bool:
        """False once the value has been joined, since its tiles would then be a second copy."""
        tiles = self._tiles.get(value) if isinstance(value, Value) else None
        return tiles is not None and tiles.axis == axis and value not in self._joined

    def _join(self, op: Op) -> None:
        needed = [value for value in op.outputs if value in self._cuts.whole]
        is_whole = (value not in self._tiles or value in self._joined for value in op.inputs)
        if needed and op.name in CHEAP and all(is_whole):
            self._builder.ops.append(op)
        else:
            for value in needed:
                tiles = self._tiles[value]
                self._define(
                    op, value, self._call(op, (_joined, tiles.axis), *tiles.values.values())[0]
                )
        self._joined.update(needed)

    def _leave_in_slices(self, op: Op, result: Value, aliases: dict[Value, Value]) -> list[Value]:
        array = self._old.aliases.get(result, result)
        tiles, slices = self._tiles[array], []
        for span, old in tiles.values.items():
            taken = self._take(op, result, tiles.axis, span)
            new = self._distinct(op, taken, [result, *self._slices])
            slices.append(new)
            self._slices[new] = Slice(array, tiles.axis, span.start)
            if array != result:
                aliases[new] = old
        return slices

    def _call(self, op: Op, code: tuple[Any, ...], *operands: Operand) -> list[Operand]:
        """`code` is a function and its first arguments. Its operations get the line of `op`."""
        builder, avals = self._builder, tuple(map(self._builder.aval_of, operands))
        is_shared = code[0] in _PLUMBING and op.equation and not region_in(op.callers)
        # Tracing takes most of this pass's time.
        traces = _shared_traces if is_shared else self._traces
        key = op.equation.ctx if op.equation and is_shared else op, code, avals
        if key not in traces:
            jaxpr = builder.trace(partial(code[0], *code[1:]), operands, op.origins)
            traces[key] = _jax.without_sources(jaxpr) if is_shared else jaxpr
        return builder.inline(traces[key], operands, op.origins, verbatim=True)

    def _typed_as(self, op: Op, value: Value, made: Operand) -> Operand:
        wanted, actual = self._old.avals[value], self._builder.aval_of(made)
        if (actual.dtype, actual.weak_type) == (wanted.dtype, wanted.weak_type):
            return made
        return self._call(op, (_jax.convert, wanted.dtype, wanted.weak_type), made)[0]

    def _new_tile(self, value: Value, axis: int, span: range) -> Value:
        aval = self._old.avals[value]
        return self._builder.new_value(aval.update(shape=with_item(aval.shape, axis, len(span))))

    def _distinct(self, op: Op, made: Operand, others: Sequence[Operand]) -> Value:
        """Copies `made` if it is a literal or one of `others`, so that no value has two roles."""
        if isinstance(made, Value) and made not in others:
            return made
        return self._define(op, self._builder.new_value(self._builder.aval_of(made)), made)

    def _define(self, op: Op, value: Value, made: Operand) -> Value:
        self._builder.ops.append(Op(None, (made,), (value,), op.origins))
        return value


def _rows(axis: int, start: int, stop: int, tile: jax.Array) -> jax.Array:
    return lax.slice_in_dim(tile, start, stop, axis=axis)


def _joined(axis: int, *tiles: jax.Array) -> jax.Array:
    return lax.concatenate(tiles, axis)


def _sliced(axis: int, length: int, whole: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(whole, start, length, axis)


_PLUMBING = _rows, _joined, _sliced, _jax.convert, lax.add
_shared_traces: dict[Hashable, _jax.Jaxpr] = {}
"""Traces of the `_PLUMBING`, which is the same for any operation. They hold no arrays."""
