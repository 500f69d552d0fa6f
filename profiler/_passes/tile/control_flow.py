"""The tiling rules of loops and branches, which follow from those of the operations inside them.

The axes that rules tie together form classes, as in sharding propagation, through all bodies. If
every operation can run a tile of one class by itself, so can the loop: that is the case for the
batch of a `vmap`. A tile's sum over that class is a partial sum, and may only be added up.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._ir import (
    LOOPS,
    VIEWS,
    Graph,
    Op,
    Operand,
    Ports,
    Value,
    accumulator_for,
    bind_bodies,
    bodies_of,
    is_predicate,
    once_per_graph,
    read,
    region_in,
)
from .rule import TilingRule, scaled_spans
from .rules import call_of, is_usable, tiling_rules

Place = Hashable
"""A value with its graph, or an operand of the outermost loop by its number."""

_ADDING = frozenset({"add", "add_any", "concatenate", "pad", "stack", "sub"})
_SCALING = VIEWS | {"dynamic_slice", "mul", "neg", "reduce_sum", "slice"}


@once_per_graph
def control_flow_rules(graph: Graph, op: Op) -> list[TilingRule]:
    if graph.mesh or region_in(op.callers) or not op.is_repeatable:
        return []
    nest, rules = _Nest(graph, op), list(_map_rules(graph, op))
    for axes in nest.classes():
        if rule := _Batch(nest, axes).rule():
            rules.append(rule)
    return [rule for rule in rules if is_usable(graph, op, rule)]


def _map_rules(graph: Graph, op: Op) -> Iterator[TilingRule]:
    """A scan without a carry can be tiled along its iterations, which are independent."""
    ports, call = Ports.of(op), call_of(graph, op)
    if op.name == "scan" and not ports.carried:
        reads = tuple(0 if number in ports.sliced else None for number in range(len(op.operands)))

        def run(length: int, _: Any, *operands: Any) -> Any:
            return call.bind(*operands, length=length)

        yield TilingRule(call.parameters["length"], reads, (0,) * len(op.outputs), run, summed=())


class _Flow(NamedTuple):
    source: Place
    target: Place


class _Nest:
    """A loop with all that is inside it, and a union-find of the axes that are tied together."""

    def __init__(self, graph: Graph, op: Op) -> None:
        self.graph, self.op = graph, op
        self.operands: list[Place] = list(range(len(op.operands)))
        self.avals: dict[Place, Any] = dict(enumerate(map(graph.aval_of, op.operands)))
        self.avals |= {(graph, value): graph.avals[value] for value in op.outputs}
        self.flows: list[_Flow] = []
        self.predicates: list[Place] = []
        self.rules: dict[tuple[Graph, Op], list[TilingRule]] = {}
        self._parents: dict[tuple[Place, int], tuple[Place, int]] = {}
        self._iterations: set[tuple[Place, int]] = set()
        """The axes that scans run along."""
        self._add_loop(graph, op, self.operands)

    def classes(self) -> list[dict[Place, int]]:
        """The classes of axes that the loop could be tiled along. Each reaches its operands or
        outputs, has at most one axis of any value, and none that a scan runs along."""
        members: dict[Hashable, list[tuple[Place, int]]] = defaultdict(list)
        for axis in self._parents:
            members[self._root(axis)].append(axis)
        outer = {*self.operands, *_places(self.graph, self.op.outputs)}
        classes = []
        for tied in members.values():
            axes = dict(tied)
            is_batch = len(axes) == len(tied) and self._iterations.isdisjoint(tied)
            if is_batch and not outer.isdisjoint(axes):
                classes.append(axes)
        return classes

    def _add_loop(self, graph: Graph, op: Op, operands: Sequence[Place]) -> None:
        ports, outputs = Ports.of(op), _places(graph, op.outputs)
        finals = dict(zip(ports.carried, outputs, strict=False))
        self.predicates += operands[:1] if op.name == "cond" else ()
        for number, body in enumerate(bodies_of(op)):
            self.avals |= {(body, value): aval for value, aval in enumerate(body.avals)}
            for argument, operand in enumerate(ports.arguments[number]):
                self._add_flow(operands[operand], (body, argument))
                if operand in finals:
                    self._add_flow(operands[operand], finals[operand])
                    self._add_flow(finals[operand], (body, argument))
            for inner in body.ops:
                self._add_op(body, inner)
            results = _places(body, body.results)
            if not is_predicate(op, number):
                for result, output in zip(results, outputs, strict=True):
                    self._add_flow(result, output)
                continue
            # Under `vmap` there is a predicate for each row of the carry.
            self.predicates += results
            for axis in range(self.avals[results[0]].ndim):
                self._join([(place, axis) for place in (*results, *outputs)])

    def _add_op(self, body: Graph, op: Op) -> None:
        if op.name in LOOPS:
            self._add_loop(body, op, _places(body, op.operands))
            return
        self.rules[body, op] = tiling_rules(body, op)
        for rule in self.rules[body, op]:
            tied = (*rule.reads(op), *rule.writes(op))
            self._join([((body, value), axis) for value, axis in tied if axis is not None])

    def _add_flow(self, source: Place, target: Place) -> None:
        """Ties the axes from the last backwards, since a scan's stack has one more in front."""
        self.flows.append(_Flow(source, target))
        ranks = [getattr(self.avals.get(place), "ndim", 0) for place in (source, target)]
        if ranks[0] != ranks[1]:
            self._iterations.add((source if ranks[0] > ranks[1] else target, 0))
        for back in range(1, min(ranks) + 1):
            self._join([(source, ranks[0] - back), (target, ranks[1] - back)])

    def _join(self, axes: Sequence[tuple[Place, int]]) -> None:
        for axis in axes:
            self._parents[self._root(axis)] = self._root(axes[0])

    def _root(self, axis: tuple[Place, int]) -> tuple[Place, int]:
        parents = self._parents
        while parents.setdefault(axis, axis) != axis:
            parents[axis] = parents[parents[axis]]
            axis = parents[axis]
        return axis


class _Batch:
    """One class of axes, and the loop for a tile of it."""

    def __init__(self, nest: _Nest, axes: dict[Place, int]) -> None:
        self._nest, self._axes = nest, axes
        lengths = {place: nest.avals[place].shape[axis] for place, axis in axes.items()}
        self._length = int(np.gcd.reduce(list(lengths.values())))
        self._scales = {place: length // max(1, self._length) for place, length in lengths.items()}
        self._rules: dict[Op, TilingRule] = {}
        self._partial_sums: set[Place] = set()
        self._reduces_over_vmap = False

    def rule(self) -> TilingRule | None:
        nest, graph, op = self._nest, self._nest.graph, self._nest.op
        if self._length < 2 or not all(self._choose_rule(*inner) for inner in nest.rules):
            return None
        if self._partial_sums and (self._reduces_over_vmap or not self._follow_partial_sums()):
            return None
        outputs = _places(graph, op.outputs)
        pairs = zip(op.outputs, outputs, strict=True)
        # An untiled output, such as the number of iterations, would now differ between tiles.
        if self._reduces_over_vmap and any(
            value in graph.read_values and place not in self._axes for value, place in pairs
        ):
            return None
        return TilingRule(
            self._length,
            tuple(map(self._axes.get, nest.operands)),
            tuple(map(self._axes.get, outputs)),
            partial(self._run_loop, graph, op, nest.operands),
            scaled_spans([self._scales.get(place, 1) for place in nest.operands]),
            reads_start=True,
            summed=tuple(n for n, place in enumerate(outputs) if place in self._partial_sums),
        )

    def _choose_rule(self, body: Graph, op: Op) -> bool:
        """Whether the operation can run on a tile. One that reads no tile needs no rule, since its
        outputs can be sliced."""
        reads = tuple(map(self._axes.get, _places(body, op.operands)))
        writes = tuple(map(self._axes.get, _places(body, op.outputs)))
        reads_tiles = any(axis is not None for axis in reads)
        if op.name in _jax.ACROSS_VMAP:
            self._reduces_over_vmap |= reads_tiles
            return True
        for rule in self._nest.rules[body, op]:
            if (rule.operands, rule.outputs) == (reads, writes) and self._lines_up(body, op, rule):
                self._rules[op] = rule
                if rule.totals:
                    self._partial_sums.add((body, op.outputs[0]))
                return not rule.totals or rule.fold is lax.add or op.name == "scatter-add"
        return not reads_tiles

    def _lines_up(self, body: Graph, op: Op, rule: TilingRule) -> bool:
        """Whether each tile reads only its own rows, which a window, a shift or a stride
        doesn't."""
        scale, rest = divmod(rule.length, self._length)
        statics = set()
        for row in () if rest else (0, 1, self._length - 1):
            tile = rule.tile(range(row * scale, (row + 1) * scale))
            statics.add(tile.static)
            for place, span in zip(_places(body, op.operands), tile.spans, strict=True):
                rows = self._scales.get(place)
                if rows and span != range(row * rows, (row + 1) * rows):
                    return False
        return len(statics) == 1

    def _follow_partial_sums(self) -> bool:
        """Whether partial sums pass only through linear operations, in wide enough types."""
        nest, partial_sums, count = self._nest, self._partial_sums, 0
        while count < len(partial_sums):
            count = len(partial_sums)
            partial_sums.update([flow.target for flow in nest.flows if flow.source in partial_sums])
            for body, op in nest.rules:
                numbers = [n for n, x in enumerate(_places(body, op.operands)) if x in partial_sums]
                if numbers and not _is_linear(body, op, numbers):
                    return False
                partial_sums.update(_places(body, op.outputs) if numbers else ())
        dtypes = {nest.avals[place].dtype for place in partial_sums}
        is_wide = all(accumulator_for(dtype) == dtype for dtype in dtypes)
        return (
            is_wide
            and partial_sums.isdisjoint(self._axes)
            and partial_sums.isdisjoint(nest.predicates)
        )

    def _run_loop(
        self, graph: Graph, op: Op, places: Sequence[Place], length: int, start: Any, *operands: Any
    ) -> Sequence[Any]:
        ports, outputs = Ports.of(op), _places(graph, op.outputs)

        def run_body(number: int, shared: Any, carry: Any, xs: Any) -> list[Any]:
            (*consts, start), body = shared, bodies_of(op)[number]
            known = [*consts, *carry, *xs]
            arguments = [known[operand] for operand in ports.arguments[number]]
            env = self._run_body(body, arguments, length, start)
            results = [env[value] for value in body.results]
            if is_predicate(op, number):
                return results
            sources = _places(body, body.results)
            return list(map(partial(self._as_partial_sum, start), results, sources, outputs))

        carry = [
            self._as_partial_sum(start, operands[number], places[number], output)
            for number, output in zip(ports.carried, outputs, strict=False)
        ]
        bodies = [partial(run_body, number) for number in range(len(ports.arguments))]
        shared, xs = [*operands[: ports.carried.start], start], operands[ports.sliced.start :]
        return bind_bodies(op, bodies, shared, carry, list(xs))

    def _run_body(
        self, body: Graph, arguments: Sequence[Any], length: int, start: Any
    ) -> dict[Value, Any]:
        env = dict(enumerate(arguments))
        env |= {v: self._sliced((body, v), x, length, start) for v, x in body.constants.items()}
        for op in body.ops:
            places, outputs = _places(body, op.operands), _places(body, op.outputs)
            operands = [read(env, operand) for operand in op.operands]
            equation = op.equation and _jax.inlined(op.equation, op.callers)
            with _jax.equation_context(equation):
                for number in _summands(op):
                    operands[number] = self._as_partial_sum(
                        start, operands[number], places[number], outputs[0]
                    )
                if op.name in LOOPS:
                    made = self._run_loop(body, op, places, length, start, *operands)
                elif (rule := self._rules.get(op)) and rule.run:
                    scale = rule.length // self._length
                    static = rule.tile(range(length * scale)).static
                    made = jax.tree.leaves(rule.run(static, start * np.uint32(scale), *operands))
                else:
                    made = _jax.bind(equation, operands) if equation else operands
                    if not rule:
                        made = [
                            self._sliced(place, whole, length, start)
                            for place, whole in zip(outputs, made, strict=True)
                        ]
                env |= {
                    value: _jax.typed_as(body.avals[value], x)
                    for value, x in zip(op.outputs, made, strict=True)
                }
        return env

    def _sliced(self, place: Place, whole: Any, length: int, start: Any) -> Any:
        if place not in self._axes:
            return whole
        scale = self._scales[place]
        first = start * np.uint32(scale)
        return lax.dynamic_slice_in_dim(whole, first, length * scale, self._axes[place])

    def _as_partial_sum(self, start: Any, x: Any, source: Place, target: Place) -> Any:
        """Where a value that every tile has in full joins a partial sum, only the first tile keeps
        it."""
        if target not in self._partial_sums or source in self._partial_sums:
            return x
        return lax.select(start == 0, x, jnp.zeros_like(x))


def _places(graph: Graph, operands: Sequence[Operand]) -> list[Place]:
    return [(graph, x) if isinstance(x, Value) else None for x in operands]


def _summands(op: Op) -> range:
    """The operands that an operation adds up, or chooses among."""
    if op.name in _ADDING:
        return range(len(op.operands))
    if op.name == "select_n":
        return range(1, len(op.operands))
    return range({"dynamic_update_slice": 2, "scatter-add": 1}.get(op.name, 0))


def _is_linear(body: Graph, op: Op, partial_sums: list[int]) -> bool:
    if op.name in ("convert_element_type", "div"):
        return partial_sums == [0] and jnp.issubdtype(body.avals[op.outputs[0]].dtype, np.inexact)
    if op.name in _SCALING:
        return partial_sums == [0] or (op.name == "mul" and partial_sums == [1])
    return set(partial_sums).issubset(_summands(op))
