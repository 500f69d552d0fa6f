"""Rewrites a graph, the step's or a loop's body, for one microbatch.

A value keeps its number. One with a row for each example gets the microbatch's shape, and a share
gets its accumulator's type.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ... import _jax
from ..._ir import (
    BodyFunction,
    Builder,
    Graph,
    Op,
    Operand,
    Value,
    accumulator_for,
    evaluate,
    without_dead_code,
)
from ..._passes.tile import Call, call_of, unrounded
from .axes import POSITIONAL, SUM, BatchAxis, Tiling
from .errors import UnsplittableError
from .flow import LoopFlow, inner_axis, outer_axis, predicate_axis
from .loops import Body
from .resizing import Resizer
from .sums import Kind, Sums

_Port = tuple[int, BatchAxis | None]
"""The number of a loop's operand or output, and the axis along which it passes as a tile."""


class Writer:
    def __init__(self, sums: Sums, size: int, parts: int, number: Value | None = None) -> None:
        self._sums, self._flow, self._old = sums, sums.flow, sums.flow.graph
        self._size, self._parts, self._builder = size, parts, Builder(self._old)
        self._resizer = Resizer(self._flow.batch_size, size)
        self._traces: dict[Any, core.JaxprEqn] = {}
        self._tiles: dict[tuple[Value, BatchAxis], Operand] = {}
        if number is None:
            number = self._builder.new_value(jax.core.ShapedArray((), np.uint32))
        self.number = number
        for value, axis in self._flow.axes.items():
            self._builder.avals[value] = self._tile_aval(value, axis)
        for value in self._old.arguments:
            if sums.kind(value) is Kind.SHARE:
                self._builder.avals[value] = self._share_aval(value)

    def write(self) -> None:
        for op in self._old.ops:
            if op in self._flow.loops:
                self._write_loop(self._flow.loops[op])
            elif tiling := self._flow.tilings.get(op):
                self._write_tiled(op, tiling)
            elif op in self._sums.summands:
                self._write_linear(op)
            else:
                self._write_whole(op)
                for tiling in self._flow.tile_makers.get(op, ()):
                    self._write_tiles_of(op, tiling)
            self._after(op)

    def finish(self, graph: Graph) -> Graph:
        self._builder.ops = without_dead_code(self._builder.ops, graph.results)
        return self._builder.finish(graph)

    def _after(self, op: Op) -> None:
        pass

    def _write_whole(self, op: Op) -> None:
        self._builder.ops.append(op)

    def _write_tiled(self, op: Op, tiling: Tiling) -> None:
        operands = [
            self._share(op, x) if number in tiling.summands else self._read(op, x, axis)
            for number, (x, axis) in enumerate(zip(op.operands, tiling.operands, strict=True))
        ]
        reduced = [value for value in op.outputs if value in self._sums.reductions]
        if not reduced:
            self._builder.ops.append(self._resized(op, tiling, operands, op.outputs))
            return
        if op.name == "scan":
            # Its body adds in the carry's own type, as on one device.
            pairs = zip(operands, op.operands, strict=True)
            operands = [self._typed(op, x, self._old.aval_of(old).dtype) for x, old in pairs]
        outputs = [self._fresh(v) if v in reduced else v for v in op.outputs]
        resized = self._resized(op, tiling, operands, outputs)
        is_sum = tiling.reduction == SUM and op.name != "scan" and not tiling.is_opaque
        shares = self._unrounded(resized) if is_sum else self._add(resized)
        for value, share in zip(op.outputs, shares, strict=True):
            if value in reduced:
                self._reduce(op, value, share)

    def _write_tiles_of(self, op: Op, tiling: Tiling) -> None:
        operands = list(map(partial(self._read, op), op.operands, tiling.operands))
        axes = list(filter(None, tiling.outputs))
        tiles: Sequence[Operand]
        if op.name in POSITIONAL and not any(tiling.operands):
            generated = partial(self._resizer.generated, call_of(self._old, op), axes[0])
            tiles = self._call(op, generated, self.number, *operands)
        else:
            avals = map(self._tile_aval, op.outputs, axes)
            outputs = list(map(self._builder.new_value, avals))
            tiles = self._add(self._resized(op, tiling, operands, outputs))
        for value, axis, tile in zip(op.outputs, axes, tiles, strict=True):
            self._tiles[value, axis] = tile

    def _write_linear(self, op: Op) -> None:
        summands, operands = self._sums.summands[op], list(op.operands)
        for number in summands:
            operands[number] = self._share(op, operands[number])
        outputs = tuple(map(self._fresh, op.outputs))
        shares = self._unrounded(Op(op.equation, tuple(operands), outputs, op.callers))
        for value, share in zip(op.outputs, shares, strict=True):
            self._define(op, value, share, self._share_aval(value))

    def _write_loop(self, own: LoopFlow) -> None:
        loop, op = own.loop, own.loop.op
        bodies = self._sums.bodies[op]
        writers = [Writer(sums, self._size, self._parts) for sums in bodies]
        is_share = [value in self._sums.reductions for value in op.outputs]
        inputs, outputs = self._ports(own)

        operands: dict[Any, Operand] = {}
        for number, axis in inputs:
            operand = op.operands[number]
            if number in loop.carried and is_share[loop.carried.index(number)]:
                operands[number, axis] = self._share(op, operand)
            else:
                operands[number, axis] = self._read(op, operand, axis)
        operands["number", None] = self.number
        graphs = []
        for body, writer in zip(loop.bodies, writers, strict=True):
            graph, arguments = writer._write_body(own, body, inputs, outputs, is_share)
            for value, array in graph.constants.items():
                operands[id(array), None] = self._builder.constant(array, graph.avals[value])
                arguments[id(array), None] = value
            graphs.append((graph, arguments))

        carried = [port for port in inputs if port[0] in loop.carried]
        sliced = [port for port in inputs if port[0] in loop.sliced]
        shared = [port for port in operands if port not in carried + sliced]
        functions = [_as_function(*pair, shared + carried + sliced) for pair in graphs]

        def bind(*given: Any) -> Sequence[Any]:
            arrays = dict(zip(operands, given, strict=True))
            groups = ([arrays[port] for port in ports] for ports in (shared, carried, sliced))
            return loop.bind(functions, *groups)

        for (number, axis), made in zip(
            outputs, self._call(op, bind, *operands.values()), strict=True
        ):
            value = op.outputs[number]
            if is_share[number]:
                self._reduce(op, value, made)
            elif axis == own.outputs[number]:
                self._define(op, value, made)
            elif axis:
                self._tiles[value, axis] = made

    def _ports(self, own: LoopFlow) -> tuple[list[_Port], list[_Port]]:
        """An operand or an output may pass both whole and as tiles. What isn't read is pruned."""
        loop, inputs, outputs = (
            own.loop,
            list(enumerate(own.operands)),
            list(enumerate(own.outputs)),
        )
        for body, flow in zip(loop.bodies, own.flows, strict=True):
            for argument, number in enumerate(body.operands):
                for axis in () if number in loop.carried else sorted(flow.tiles.get(argument, ())):
                    inputs.append((number, outer_axis(axis, number in loop.sliced)))
        for number in range(len(own.outputs)):
            outputs += [(number, axis) for axis in self._flow.output_tiles(own, number)]
        return list(dict.fromkeys(inputs)), list(dict.fromkeys(outputs))

    def _write_body(
        self,
        own: LoopFlow,
        body: Body,
        inputs: list[_Port],
        outputs: list[_Port],
        is_share: list[bool],
    ) -> tuple[Graph, dict[Any, Value]]:
        """Returns the new body, and its argument for each input that it takes."""
        loop, op = own.loop, own.loop.op
        arguments: dict[Any, Value] = {("number", None): self.number}
        for number, axis in inputs:
            if number in body.operands:
                argument = body.operands.index(number)
                if (inner := inner_axis(axis, number in loop.sliced)) and not own.operands[number]:
                    tile = self._builder.new_value(self._tile_aval(argument, inner))
                    self._tiles[argument, inner] = argument = tile
                arguments[number, axis] = argument
        self.write()
        results: list[Operand] = []
        if body.is_predicate:
            results.append(self._read(op, self._old.results[0], predicate_axis(own)))
        for number, axis in () if body.is_predicate else outputs:
            result = self._old.results[number]
            if is_share[number]:
                results.append(self._share(op, result))
            else:
                results.append(self._read(op, result, inner_axis(axis, loop.is_stacked(number))))
        owned = self._builder.distinct_results(results, list(arguments.values()))
        return self.finish(replace(self._old, results=owned, returned=owned)), arguments

    def _reduce(self, op: Op, value: Value, share: Operand) -> None:
        """Defines a value of which the examples gave that share."""
        if self._sums.kind(value) is Kind.SHARE:
            self._define(op, value, share, self._share_aval(value))
        else:
            self._define(op, value, self._extrapolated(op, share))

    def _extrapolated(self, op: Op, share: Operand) -> Operand:
        """The sum if all microbatches were like this one."""
        return self._with_parts(op, lax.mul, share) if self._parts > 1 else share

    def _with_parts(self, op: Op, function: Callable[..., Any], operand: Operand) -> Value:
        """Multiplies or divides by the number of microbatches. A deep network does that thousands
        of times, so each shape is traced only once."""
        aval = self._builder.aval_of(operand)
        if (function, aval) not in self._traces:
            parts = np.array(self._parts, aval.dtype)
            jaxpr = self._builder.trace(lambda x: function(x, parts), [operand], ())
            (self._traces[function, aval],) = _jax.unpack_jaxpr(jaxpr)[0].eqns
        equation = self._traces[function, aval].replace(source_info=op.origins[0].source_info)
        operands: Any = operand, equation.invars[1]
        return self._add(Op(equation, operands, (self._builder.new_value(aval),), op.origins))[0]

    def _read(self, op: Op, operand: Operand, axis: BatchAxis | None) -> Operand:
        if not axis or not isinstance(operand, Value) or operand in self._flow.axes:
            return operand
        if (operand, axis) not in self._tiles:
            taken = partial(self._resizer.taken, axis)
            (self._tiles[operand, axis],) = self._call(op, taken, self.number, operand)
        return self._tiles[operand, axis]

    def _share(self, op: Op, operand: Operand) -> Operand:
        """This microbatch's term of a sum that comes to the operand."""
        kind = self._sums.kind(operand)
        if kind is Kind.SHARE or self._parts == 1:
            return operand
        wide = self._typed(op, operand, self._share_aval(operand).dtype)
        if kind is Kind.STATISTIC:
            return self._with_parts(op, lax.div, wide)
        return wide if self._is_zero(operand) else self._call(op, _in_first, self.number, wide)[0]

    def _is_zero(self, operand: Operand) -> bool:
        if not isinstance(operand, Value):
            return bool(operand.val == 0)
        maker = self._flow.makers.get(operand)
        return bool(maker and maker.name == "broadcast_in_dim" and self._is_zero(maker.operands[0]))

    def _resized(
        self, op: Op, tiling: Tiling, operands: list[Operand], outputs: Sequence[Value]
    ) -> Op:
        if not op.equation:
            return Op(None, tuple(operands), tuple(outputs), op.callers)
        if tiling.own_rows is not None and (rows := tiling.operands[0]):
            moved = partial(self._resizer.own_rows, rows, tiling.own_rows)
            (operands[1],) = self._call(op, moved, operands[1])
        avals = list(map(self._builder.aval_of, (*operands, *outputs)))
        if tiling.is_opaque:
            equation = self._flow.opaque.resized(op, self._size, avals)
        else:
            changes = self._resizer.changes(op, tiling, avals[-1].shape)
            equation = _jax.retyped(op.equation, avals, changes)
        if not equation:
            raise UnsplittableError.because(
                f"the {op.describe()} isn't the same operation for a batch of {self._size}",
                "Keep the size of the batch out of its control flow.",
            )
        return Op(equation, tuple(operands), tuple(outputs), op.callers)

    def _unrounded(self, op: Op) -> Sequence[Operand]:
        avals = list(map(self._builder.aval_of, op.operands + op.outputs))
        if not op.equation:
            return op.operands
        own = [var.aval.dtype for var in (*op.equation.invars, *op.equation.outvars)]  # type: ignore[attr-defined]
        is_wide = own == [aval.dtype for aval in avals] and accumulator_for(own[-1]) == own[-1]
        if is_wide or self._parts == 1:
            return self._add(op)
        before = [var.aval for var in op.equation.invars]
        call = Call(op.equation, before, avals[len(op.operands) :])
        return self._call(op, partial(unrounded, call), *op.operands)

    def _tile_aval(self, value: Value, axis: BatchAxis) -> Any:
        return self._resizer.aval(self._old.avals[value], axis)

    def _share_aval(self, operand: Operand) -> Any:
        aval = self._old.aval_of(operand)
        wide = accumulator_for(aval.dtype) if self._parts > 1 else aval.dtype
        return aval if wide == aval.dtype else aval.update(dtype=wide, weak_type=False)

    def _fresh(self, value: Value) -> Value:
        return self._builder.new_value(self._builder.avals[value])

    def _add(self, op: Op) -> Sequence[Value]:
        self._builder.ops.append(op)
        return op.outputs

    def _call(self, op: Op, function: Callable[..., Any], *operands: Operand) -> list[Operand]:
        """Traces a function into the graph, with the line and the scopes of `op`."""
        jaxpr = self._builder.trace(function, operands, op.origins)
        return self._builder.inline(jaxpr, operands, op.origins, verbatim=True)

    def _typed(self, op: Op, operand: Operand, dtype: Any) -> Operand:
        if self._builder.aval_of(operand).dtype == dtype:
            return operand
        return self._call(op, partial(_jax.convert, dtype, False), operand)[0]

    def _define(self, op: Op, value: Value, made: Operand, aval: Any = None) -> Value:
        aval = self._builder.avals[value] = aval or self._builder.avals[value]
        self._add(Op(None, (self._typed(op, made, aval.dtype),), (value,), op.origins))
        return value


def _as_function(graph: Graph, arguments: Mapping[Any, Value], ports: list[Any]) -> BodyFunction:
    def function(shared: Sequence[Any], carry: Sequence[Any], x: Sequence[Any]) -> list[Any]:
        given = zip(ports, (*shared, *carry, *x), strict=True)
        env = evaluate(
            graph.ops, {arguments[port]: own for port, own in given if port in arguments}
        )
        return [env[value] for value in graph.results]

    return function


def _in_first(number: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(number == 0, x, jnp.zeros_like(x))
