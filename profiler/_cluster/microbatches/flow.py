"""Follows the batch's axis through a graph, as a sharding is propagated.

Forwards, it finds the values that have a row for each example. Backwards, it finds the values that
don't come from the batch but meet it row by row, such as a dropout mask, of which a microbatch
needs only its own tile.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..._ir import CONVOLUTION, LOOPS, Graph, Op, Operand, Value
from .axes import Axes, BatchAxis, Tiling, find_tiling, takes_rules
from .errors import USE_A_MESH, UnsplittableError, inside
from .loops import Body, Loop
from .opaque import OpaqueOperations
from .own_rows import find_own_rows
from .scopes import is_cotangent


@dataclass(frozen=True, eq=False)
class LoopFlow:
    loop: Loop
    flows: Sequence["Flow"]
    """One for each body."""
    operands: Axes
    outputs: Axes


class Flow:
    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[BatchAxis | None],
        batch_size: int,
        opaque: OpaqueOperations,
        outer: "tuple[Flow, Loop, Body] | None" = None,
    ) -> None:
        self.graph, self.batch_size, self.opaque, self._outer = graph, batch_size, opaque, outer
        self.makers = {value: op for op in graph.ops for value in op.outputs}
        self.axes = {v: axis for v, axis in zip(graph.arguments, arguments, strict=True) if axis}
        """The batch's axis in each value that comes from the batch."""
        self.tilings: dict[Op, Tiling] = {}
        """The tiling of each operation that reads such a value, apart from those in `loops`."""
        self.loops: dict[Op, LoopFlow] = {}
        self.tiles: dict[Value, set[BatchAxis]] = defaultdict(set)
        """For each value that doesn't come from the batch, the axes along which it is read."""
        self.tile_makers: dict[Op, dict[Tiling, None]] = defaultdict(dict)
        """A tile that none of these makes is taken from the whole value."""
        self.fed_back: set[Value] = set()
        """The values without rows for the examples that the examples' own work needs."""
        for op in graph.ops:
            if not self.axes.keys().isdisjoint(op.inputs):
                outputs = self._follow(op)
                self.axes |= {v: axis for v, axis in zip(op.outputs, outputs, strict=True) if axis}

    @cached_property
    def readers(self) -> dict[Value, list[Op]]:
        readers = defaultdict(list)
        for op in self.graph.ops:
            for value in dict.fromkeys(op.inputs):
                readers[value].append(op)
        return readers

    def reads_examples(self, op: Op) -> bool:
        return op in self.tilings or op in self.loops

    def axis_of(self, operand: Operand) -> BatchAxis | None:
        return self.axes.get(operand) if isinstance(operand, Value) else None

    def outer_operand(self, argument: Value) -> "tuple[Flow, Operand] | None":
        """What the loop around this body passes as that argument, unless it is a carry."""
        if not self._outer:
            return None
        flow, loop, body = self._outer
        number = body.operands[argument]
        return None if number in loop.carried else (flow, loop.op.operands[number])

    def stacked_result(self, scan: Op, output: Value) -> "tuple[Flow, Value] | None":
        number, own = scan.outputs.index(output), self.loops.get(scan)
        if not own or not own.loop.is_stacked(number):
            return None
        return own.flows[0], own.flows[0].graph.results[number]

    def _follow(self, op: Op) -> Axes:
        known = tuple(map(self.axis_of, op.operands))
        if op.name not in LOOPS:
            self.tilings[op] = self._tiling(op, known + (None,) * len(op.outputs))
            return self.tilings[op].outputs
        loop = Loop.of(op)
        if any(own and own.axis == 0 for own in known[loop.sliced.start :]):
            self.tilings[op] = _map_over_examples(loop, known)
            return self.tilings[op].outputs
        with inside(op):
            self.loops[op] = self._follow_loop(loop, list(known))
        return self.loops[op].outputs

    def _tiling(self, op: Op, known: Axes) -> Tiling:
        graph = self.graph
        if op.has_effects and not op.outputs and "debug" in op.name:
            return Tiling(known, ())
        tiling = find_tiling(graph, op, known, self.batch_size)
        if not tiling or None in tiling.outputs:
            tiling = find_own_rows(self, op, known) or tiling
        if not tiling and (not takes_rules(op) or _has_a_group_for_each(op, self.batch_size)):
            tiling = self.opaque.find_tiling(graph, op, known)
            pairs = zip(op.outputs, tiling.outputs, strict=True) if tiling else ()
            # Only in a gradient is it certain that what lacks the batch's axis is a sum over it.
            if any(not axis and graph.sizes[v] for v, axis in pairs) and not is_cotangent(op):
                tiling = None
        if not tiling:
            raise _mixes_examples(op)
        return tiling

    def _follow_loop(self, loop: Loop, operands: list[BatchAxis | None]) -> LoopFlow:
        """A carry that starts without the examples may get them, so this runs to a fixed point."""
        while True:
            flows, before = [], list(operands)
            outputs: list[BatchAxis | None] = [None] * len(loop.op.outputs)
            for body in loop.bodies:
                arguments = [inner_axis(operands[n], n in loop.sliced) for n in body.operands]
                outer = self, loop, body
                flows.append(Flow(body.graph, arguments, self.batch_size, self.opaque, outer))
                for number, result in enumerate(() if body.is_predicate else body.graph.results):
                    axis = outer_axis(flows[-1].axis_of(result), loop.is_stacked(number))
                    outputs[number] = _joined(loop.op, outputs[number], axis)
            of_predicate = _predicate_axis(loop, flows[0], operands)
            for output, operand in enumerate(loop.carried):
                axis = _joined(loop.op, operands[operand], outputs[output], of_predicate)
                operands[operand] = outputs[output] = axis
            if operands == before:
                return LoopFlow(loop, flows, tuple(operands), tuple(outputs))

    def need(self, operand: Operand, axis: BatchAxis | None) -> None:
        """The examples' work reads that tile of the operand, or all of it."""
        if isinstance(operand, Value) and operand not in self.axes:
            self.fed_back.add(operand)
            if axis:
                self.tiles[operand].add(axis)

    def propagate_backwards(self) -> None:
        for op in reversed(self.graph.ops):
            if op in self.loops:
                self._trace_loop_back(self.loops[op])
            elif tiling := self.tilings.get(op):
                for number, operand in enumerate(op.operands):
                    if number not in tiling.summands:
                        self.need(operand, tiling.operands[number])
            elif not self.fed_back.isdisjoint(op.outputs):
                self._trace_back(op)

    def _trace_back(self, op: Op) -> None:
        for operand in op.operands:
            self.need(operand, None)
        for output in op.outputs:
            for axis in sorted(self.tiles.get(output, ())):
                known = tuple(axis if x == output else None for x in op.outputs)
                known = (None,) * len(op.operands) + known
                tiling = find_own_rows(self, op, known)
                tiling = tiling or find_tiling(self.graph, op, known, self.batch_size)
                if tiling:
                    self.tile_makers[op][tiling] = None
                    for operand, own in zip(op.operands, tiling.operands, strict=True):
                        self.need(operand, own)

    def _trace_loop_back(self, own: LoopFlow) -> None:
        loop, op = own.loop, own.loop.op
        if op.name == "cond":
            self.need(op.operands[0], None)
        for body, flow in zip(loop.bodies, own.flows, strict=True):
            if body.is_predicate:
                flow.need(body.graph.results[0], predicate_axis(own))
            for number, result in enumerate(() if body.is_predicate else body.graph.results):
                for axis in self.output_tiles(own, number):
                    flow.need(result, inner_axis(axis, loop.is_stacked(number)))
        # What one iteration needs of its carry, the one before it has to give.
        known = -1
        while known < sum(len(flow.fed_back) for flow in own.flows):
            known = sum(len(flow.fed_back) for flow in own.flows)
            for body, flow in zip(loop.bodies, own.flows, strict=True):
                flow.propagate_backwards()
                for argument, number in enumerate(body.operands):
                    if number in loop.carried and argument in flow.fed_back:
                        last = own.flows[-1]
                        last.need(last.graph.results[loop.carried.index(number)], None)
        for body, flow in zip(loop.bodies, own.flows, strict=True):
            for argument, number in enumerate(body.operands):
                if argument in flow.fed_back or own.operands[number]:
                    self.need(op.operands[number], own.operands[number])
                for axis in () if number in loop.carried else flow.tiles.get(argument, ()):
                    self.need(op.operands[number], outer_axis(axis, number in loop.sliced))

    def output_tiles(self, own: LoopFlow, number: int) -> list[BatchAxis]:
        """The axes along which the loop itself makes tiles of an output."""
        if axis := own.outputs[number]:
            return [axis]
        if number < len(own.loop.carried):
            return []
        wanted = sorted(self.tiles.get(own.loop.op.outputs[number], ()))
        return [axis for axis in wanted if axis.axis or not own.loop.is_stacked(number)]


def inner_axis(axis: BatchAxis | None, is_stacked: bool) -> BatchAxis | None:
    return axis.moved(-1) if axis and is_stacked else axis


def outer_axis(axis: BatchAxis | None, is_stacked: bool) -> BatchAxis | None:
    return axis.moved(1) if axis and is_stacked else axis


def predicate_axis(own: LoopFlow) -> BatchAxis | None:
    return _predicate_axis(own.loop, own.flows[0], own.operands)


def _predicate_axis(
    loop: Loop, flow: Flow, operands: Sequence[BatchAxis | None]
) -> BatchAxis | None:
    """Under `vmap`, a `while_loop` has many predicates, along the first axes of every carry."""
    if not loop.bodies[0].is_predicate:
        return None
    (predicate,) = flow.graph.results
    axes = [flow.axis_of(predicate), *operands[loop.carried.start :]]
    return next((own for own in axes if own and own.axis < flow.graph.avals[predicate].ndim), None)


def _joined(op: Op, *axes: BatchAxis | None) -> BatchAxis | None:
    different = set(filter(None, axes))
    if len(different) > 1:
        raise _mixes_examples(op)
    return different.pop() if different else None


def _map_over_examples(loop: Loop, known: Axes) -> Tiling:
    """Tiles a `lax.map` over the examples, or its gradient, which sums in its carry."""
    op, first = loop.op, loop.sliced.start
    axis = _joined(op, *known)
    if any(known[:first]) or not loop.only_accumulates():
        raise _mixes_examples(op)
    stacked = len(op.outputs) - len(loop.carried)
    return Tiling(
        (None,) * first + (axis,) * len(loop.sliced),
        (None,) * len(loop.carried) + (axis,) * stacked,
        summands=tuple(loop.carried),
    )


def _has_a_group_for_each(op: Op, batch_size: int) -> bool:
    """`vmap` makes such a grouped convolution where each example has its own kernel."""
    if not op.equation or op.name != CONVOLUTION:
        return False
    parameters = op.equation.params
    return not parameters["feature_group_count"] * parameters["batch_group_count"] % batch_size


def _mixes_examples(op: Op) -> UnsplittableError:
    return UnsplittableError.because(
        f"the {op.describe()} mixes or compares the examples of a batch with each other",
        f"Do that before the step, or for each example alone. {USE_A_MESH}",
    )
