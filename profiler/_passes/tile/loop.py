"""One loop over tiles: the rows that each tile computes and reads, and the code that does it.

A tile of an output needs its halo from the values before it, so those are computed a little wider.
Consecutive tiles that differ only in where they start share a `scan`. The tiles at a padded edge,
and a shorter last one, get their own.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ... import _jax
from ..._ir import CHEAP, Graph, Op, Value, read
from .rule import TilingRule

_MOST_UNEVEN_TILES = 256
"""The cap on tiles whose edges don't line up, since each may need code of its own."""
_MOST_ROWS_IN_A_TILE = 0.75
"""The largest share of a value's rows that a tile with its halo may cover."""

_Spans = dict[Op, range]
"""For one tile, the rows that each operation computes along its rule's axis."""


@dataclass
class _Series:
    """Tiles with the same code, whose starts grow evenly."""

    number: int
    """The number of the first tile."""
    count: int
    strides: list[int]


class TileLoop:
    def __init__(self, graph: Graph, rules: Mapping[Op, TilingRule], outputs: list[Value]) -> None:
        """`rules` has the body's operations in order. The outputs leave the loop whole, and the
        operations that make them are its sinks."""
        self._graph, self.rules, self.outputs = graph, rules, outputs
        self.sinks = list(dict.fromkeys(graph.makers[value] for value in outputs))
        self._makers = {
            place: op
            for op, rule in rules.items()
            for place in rule.writes(op)
            if place[1] is not None
        }
        places = (place for op, rule in rules.items() for place in rule.reads(op))
        self.inputs = [value for value, axis in places if (value, axis) not in self._makers]
        self.main = max(rules, key=lambda op: (op.name not in CHEAP, graph.bytes_of(op.outputs)))
        """The operation whose line the loop gets."""
        # Tiles that are multiples of this line up through reshapes and strides.
        lengths = [rule.length for rule in rules.values()]
        for op, rule in rules.items():
            if op.name == "reshape":
                lengths.append(graph.aval_of(op.operands[0]).shape[rule.operands[0]])
        self._units = math.gcd(*lengths)

    def count_for(self, tile_bytes: int, least: int) -> int:
        """The number of tiles that keeps each within `tile_bytes`, and is at least `least`."""
        sizes = self._graph.sizes
        largest = max(
            sizes[value]
            for op, rule in self.rules.items()
            for value, axis in (*rule.reads(op), *rule.writes(op))
            if axis is not None
        )
        longest = max(self.rules[op].length for op in self.sinks)
        if any(rule.halo for rule in self.rules.values()):
            longest = max(self._units, min(longest, _MOST_UNEVEN_TILES))
        count = -(-largest // max(1, tile_bytes))
        # In powers of two, so that nearby budgets share graphs.
        while count < least:
            count *= 2
        count = max(2, min(longest, count))
        # A shorter last tile would be compiled and tuned once more.
        return next((n for n in range(count, 2 * count) if self._units % n == 0), count)

    def shrinks(self, count: int, most_bytes: int) -> bool:
        """False if a tile needs nearly all of a value above `most_bytes`, as at a roll's edge."""
        if not any(rule.halo for rule in self.rules.values()):
            return True
        for series in self._series(count):
            for op, span in self._with_halos(self._sink_spans(series.number, count)).items():
                is_large = self._graph.bytes_of(op.outputs) > most_bytes and op not in self.sinks
                if is_large and len(span) > max(1, _MOST_ROWS_IN_A_TILE * self.rules[op].length):
                    return False
        return True

    def run(self, count: int, env: Mapping[Value, Any]) -> list[Any]:
        """Traces the loop on the inputs' arrays, and returns the outputs."""
        carry: dict[Value, Any] = {}
        for series in self._series(count):
            carry = self._run_series(env, carry, self._sink_spans(series.number, count), series)
        for op in self.sinks:
            if finish := self.rules[op].finish:
                carry[op.outputs[0]] = finish(carry[op.outputs[0]])
        avals = [self._graph.avals[value] for value in self.outputs]
        return [_jax.typed_as(aval, carry[v]) for aval, v in zip(avals, self.outputs, strict=True)]

    def _sink_spans(self, number: int, count: int) -> _Spans:
        """The rows of each sink that this tile is responsible for."""
        spans = {}
        for op in self.sinks:
            length = self.rules[op].length
            units = self._units if self._units >= count else length
            step = -(-units // count) * (length // units)
            if span := range(length)[number * step : (number + 1) * step]:
                spans[op] = span
        return spans

    def _with_halos(self, sink_spans: _Spans) -> _Spans:
        """Works back from the sinks to the rows that each operation has to compute."""
        spans = dict(sink_spans)
        for op, rule in reversed(list(self.rules.items())):
            if op not in spans:
                continue
            needs = zip(op.operands, rule.operands, rule.tile(spans[op]).spans, strict=True)
            for operand, axis, needed in needs:
                if needed and (maker := self._maker(operand, axis)):
                    scale = self._scale(maker, operand, axis)
                    needed = range(needed.start // scale, -(-needed.stop // scale))
                    so_far = spans.get(maker, needed)
                    start, stop = min(so_far.start, needed.start), max(so_far.stop, needed.stop)
                    spans[maker] = range(start, stop)
        return {op: spans[op] for op in self.rules if op in spans}

    def _scale(self, maker: Op, value: Any, axis: Any) -> int:
        return self._graph.avals[value].shape[axis] // self.rules[maker].length

    def _offset(self, spans: _Spans, operand: Any, axis: int, needed: range) -> int | None:
        """Where the needed rows start in the loop's tile of an operand. None if it makes none."""
        if not (maker := self._maker(operand, axis)):
            return None
        return needed.start - spans[maker].start * self._scale(maker, operand, axis)

    def _maker(self, operand: Any, axis: int | None) -> Op | None:
        return self._makers.get((operand, axis)) if isinstance(operand, Value) else None

    def _layout(self, sink_spans: _Spans) -> tuple[list[Any], dict[Any, int]]:
        """What a tile's code depends on, and the starts that are its operands."""
        spans, code, starts = self._with_halos(sink_spans), list[Any](), dict[Any, int]()
        for op, span in spans.items():
            rule, tile = self.rules[op], self.rules[op].tile(span)
            starts[op] = span.start
            code.append((op, len(span), tile.static))
            if op in sink_spans:
                code.append((sink_spans[op].start - span.start, len(sink_spans[op])))
            for number, (axis, needed) in enumerate(zip(rule.operands, tile.spans, strict=True)):
                if axis is not None and needed:
                    offset = self._offset(spans, op.operands[number], axis, needed)
                    starts[op, number] = needed.start
                    code.append((number, len(needed), offset))
        return code, starts

    def _series(self, count: int) -> Iterator[_Series]:
        """If two tiles in a row have the same code, so have all up to some edge. Bisection finds
        that edge, so the time doesn't grow with the tiles."""

        def layout(number: int) -> tuple[list[Any], NDArray[np.int64]]:
            code, starts = self._layout(self._sink_spans(number, count))
            return code, np.array(list(starts.values()), np.int64)

        def differs(first: int, strides: Any, number: int) -> bool:
            (code, starts), (other, others) = layout(first), layout(number)
            return code != other or not np.array_equal(starts + (number - first) * strides, others)

        first = 0
        while self._sink_spans(first, count):
            (code, starts), (following, later) = layout(first), layout(first + 1)
            strides, length = np.zeros_like(starts), 1
            if code == following:
                strides = later - starts
                others = range(first + 2, count)
                length = 2 + bisect_left(others, True, key=partial(differs, first, strides))
            yield _Series(first, length, strides.tolist())
            first += length

    def _run_series(
        self, env: Mapping[Value, Any], carry: dict[Value, Any], sink_spans: _Spans, series: _Series
    ) -> dict[Value, Any]:
        firsts, spans = self._layout(sink_spans)[1], self._with_halos(sink_spans)
        strides = dict(zip(firsts, series.strides, strict=True))

        def starts_at(index: jax.Array) -> dict[Any, jax.Array]:
            lines = {key: (first, strides[key]) for key, first in firsts.items()}
            at = {(a, b): np.uint32(a) + index * np.uint32(b) for a, b in set(lines.values())}
            return {key: at[line] for key, line in lines.items()}

        def compute(index: jax.Array, carry: dict[Value, Any]) -> list[list[Any]]:
            made = self._compute(env, spans, starts_at(index), carry)
            return [made[op] for op in sink_spans]

        if unmet := [op for op in sink_spans if carry.keys().isdisjoint(op.outputs)]:
            carry = carry | self._initial(env, unmet, spans, starts_at)

        def iteration(state: Any, _: None) -> Any:
            index, carry = state
            carry, starts = dict(carry), starts_at(index)
            for op, made in zip(sink_spans, compute(index, carry), strict=True):
                with _jax.equation_context(op.equation):
                    carry |= self._absorb(op, carry, made, sink_spans[op], spans[op], starts[op])
            return (index + np.uint32(1), carry), None

        return lax.scan(iteration, (np.uint32(0), carry), None, series.count)[0][1]

    def _initial(
        self, env: Mapping[Value, Any], ops: list[Op], spans: _Spans, starts_at: Any
    ) -> dict[Value, Any]:
        """The carry's first values. A running total's type is known only once its rule is
        traced."""
        scatters = {op: read(env, op.operands[0]) for op in ops if _is_scatter(self.rules[op])}
        carry = {op.outputs[0]: first for op, first in scatters.items()}

        def partial_results(index: jax.Array) -> list[Any]:
            made = self._compute(env, spans, starts_at(index), {})
            return [made[op][0] for op in totals]

        if totals := [op for op in ops if self.rules[op].fold]:
            avals = jax.make_jaxpr(partial_results)(np.uint32(0)).out_avals
            carry |= {op.outputs[0]: _jax.zeros(a) for op, a in zip(totals, avals, strict=True)}
        others = (v for v in self.outputs if v not in carry and self._graph.makers[v] in ops)
        return carry | {value: _jax.zeros(self._graph.avals[value]) for value in others}

    def _compute(
        self, env: Mapping[Value, Any], spans: _Spans, starts: Mapping[Any, Any], carry: Any
    ) -> dict[Op, list[Any]]:
        """One tile of each operation's outputs, or its contribution to their total."""
        made: dict[Op, list[Any]] = {}
        sliced: dict[Any, Any] = {}

        def take(op: Op, number: int, axis: int, needed: range) -> Any:
            operand = op.operands[number]
            if maker := self._maker(operand, axis):
                tile = made[maker][maker.outputs.index(operand)]
                first = self._offset(spans, operand, axis, needed) or 0
                return lax.slice_in_dim(tile, first, first + len(needed), axis=axis)
            start = starts[op, number]
            if (key := (operand, axis, len(needed), id(start))) not in sliced:
                sliced[key] = lax.dynamic_slice_in_dim(read(env, operand), start, len(needed), axis)
            return sliced[key]

        for op, span in spans.items():
            rule, tile = self.rules[op], self.rules[op].tile(span)
            equation = op.equation and _jax.inlined(op.equation, op.callers)
            with _jax.equation_context(equation):
                operands = []
                for number, axis in enumerate(rule.operands):
                    if axis is None:
                        operands.append(read(env, op.operands[number]))
                    elif tile.spans[number]:
                        operands.append(take(op, number, axis, tile.spans[number]))
                if _is_scatter(rule):
                    operands[0] = carry.get(op.outputs[0], operands[0])
                if rule.run:
                    outputs = jax.tree.leaves(rule.run(tile.static, starts[op], *operands))
                else:
                    outputs = list(_jax.bind(equation, operands)) if equation else operands
                if not rule.totals:
                    avals = [self._graph.avals[value] for value in op.outputs]
                    outputs = list(map(_jax.typed_as, avals, outputs))
            made[op] = outputs
        return made

    def _absorb(
        self,
        op: Op,
        carry: Any,
        made: list[Any],
        sink_spans: range,
        computed: range,
        start: jax.Array,
    ) -> dict[Value, Any]:
        """A sink's outputs, with one more tile written or folded into them."""
        rule, value = self.rules[op], op.outputs[0]
        if _is_scatter(rule):
            return {value: made[0]}
        if rule.fold:
            total = rule.fold(carry[value], *made)
            # Only a sum starts from the zeros that the loop is given.
            return {value: total if rule.fold is lax.add else lax.select(start > 0, total, made[0])}
        skipped, updated = sink_spans.start - computed.start, {}
        for number, ((value, axis), tile) in enumerate(zip(rule.writes(op), made, strict=True)):
            if value not in carry:
                continue
            if axis is None:
                whole = lax.add(carry[value], tile) if number in (rule.summed or ()) else tile
            else:
                scale = self._scale(op, value, axis)
                first, stop = skipped * scale, (skipped + len(sink_spans)) * scale
                rows = lax.slice_in_dim(tile, first, stop, axis=axis)
                at = (start + np.uint32(skipped)) * np.uint32(scale)
                whole = lax.dynamic_update_slice_in_dim(carry[value], rows, at, axis)
            updated[value] = _jax.typed_as(self._graph.avals[value], whole)
        return updated


def _is_scatter(rule: TilingRule) -> bool:
    """Whether each tile updates the array that the tile before it left."""
    return rule.totals and not rule.fold and rule.summed is None
