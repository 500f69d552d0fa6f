"""Turns a jaxpr into a graph."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .. import _jax
from .graph import Graph, Op, Operand, Value, needed_ops
from .regions import ENTER, LEAVE, border, can_be_inlined, region_in
from .rewrites import leaner_equivalent
from .selections import stabilise_comparisons
from .sharding import with_shardings


def flatten(
    jaxpr: _jax.Jaxpr,
    donated: Sequence[bool] = (),
    mesh: jax.sharding.Mesh | None = None,
    shardings: Sequence[Any] = (),
    callers: tuple[core.JaxprEqn, ...] = (),
    platform: str | None = None,
) -> Graph:
    """Turns a jaxpr into a graph, inlining calls and dropping dead code. A loop or a branch stays
    one operation.

    On a mesh, `shardings` are those of the arguments and then the results, or None. With a
    platform, its branches are taken, and primitives that stand for other operations are inlined.
    """
    graph = Graph((), (), (), {}, (), {}, (), mesh=mesh, platform=platform)
    builder = Builder(graph)
    arguments = tuple(builder.new_value(var.aval) for var in _jax.unpack_jaxpr(jaxpr)[0].invars)
    results = builder.distinct_results(builder.inline(jaxpr, arguments, callers), arguments)
    donors = [value for value, gives in zip(arguments, donated, strict=False) if gives]
    fixed = dict(zip((*arguments, *results), shardings, strict=False))
    fixed = {value: sharding for value, sharding in fixed.items() if sharding}
    aliases = _alias_donations(
        builder.avals, fixed if fixed.keys() >= {*results} else {}, donors, results
    )
    # A result whose sharding is left to XLA takes that of the argument that it overwrites.
    fixed = {new: fixed[old] for new, old in aliases.items() if old in fixed} | fixed
    return builder.finish(
        replace(graph, arguments=arguments, results=results, aliases=aliases, returned=results),
        fixed,
    )


class Builder:
    """Writes a new graph from an old one's values, operation by operation."""

    def __init__(self, graph: Graph) -> None:
        self.avals: list[Any] = list(graph.avals)
        self._is_on_mesh, self._platform = bool(graph.mesh), graph.platform
        self.ops: list[Op] = []
        self._constants: dict[Value, Any] = dict(graph.constants)
        self._constant_values = {id(array): value for value, array in self._constants.items()}
        self._rectified: dict[Value, Value] = {}
        self._zeros: set[Value] = set()
        self._indices: dict[int, Value] = {}
        self._left: dict[Value, tuple[Any, Any, Operand]] = {}  # its spec, inner aval and source

    def finish(self, graph: Graph, shardings: Mapping[Value, Any] | None = None) -> Graph:
        """The graph with the operations built here. On a mesh, its arguments and returned values
        take `shardings`, or else keep their own."""
        if self._platform:
            stabilise_comparisons(self)
        ops = tuple(needed_ops(self.ops, graph.results))
        used = {value for op in ops for value in op.inputs}
        constants = {value: array for value, array in self._constants.items() if value in used}
        graph = replace(graph, avals=tuple(self.avals), ops=ops, constants=constants)
        if not graph.mesh:
            return graph
        edges = (
            value for value in (*graph.arguments, *graph.returned) if value in graph.sharded_avals
        )
        return with_shardings(
            graph, shardings or {v: graph.sharded_avals[v].sharding for v in edges}
        )

    def new_value(self, aval: Any) -> Value:
        self.avals.append(aval)
        return len(self.avals) - 1

    def aval_of(self, operand: Operand) -> Any:
        return self.avals[operand] if isinstance(operand, Value) else operand.aval

    def constant(self, array: Any, aval: Any) -> Value:
        if id(array) not in self._constant_values:
            value = self._constant_values[id(array)] = self.new_value(aval)
            self._constants[value] = array
        return self._constant_values[id(array)]

    def index(self, number: int) -> Value:
        """A constant for where a tile starts. Unlike a literal, it lets all tiles share code."""
        if number not in self._indices:
            array = np.array(number, np.uint32)
            self._indices[number] = self.constant(array, jax.typeof(array))
        return self._indices[number]

    def trace(
        self,
        function: Callable[..., Any],
        operands: Sequence[Operand],
        origins: Sequence[core.JaxprEqn],
    ) -> _jax.Jaxpr:
        """Traces a function of the operands, with the source line and context of `origins`."""
        avals = [self.aval_of(operand) for operand in operands]
        return _jax.trace_in_context(next(iter(origins), None), region_in(origins), function, avals)

    def inline(
        self,
        closed: _jax.Jaxpr,
        operands: Sequence[Operand],
        callers: tuple[core.JaxprEqn, ...],
        *,
        verbatim: bool = False,
    ) -> list[Operand]:
        """Adds a jaxpr's equations, and returns its results. `verbatim` skips all rewriting."""
        jaxpr, constants = _jax.unpack_jaxpr(closed)
        env: dict[core.Var, Operand] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, array in zip(jaxpr.constvars, constants, strict=True):
            env[var] = self.constant(array, var.aval)

        def read(atom: Any) -> Operand:
            if not isinstance(atom, core.Literal):
                return env[atom]
            return self.constant(atom.val, atom.aval) if atom.aval.shape else atom  # type: ignore[attr-defined]

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if verbatim:
                outputs = self._add(equation, inputs, callers)
            elif (body := _jax.called_jaxpr(equation)) is not None:
                outputs = self.inline(body, inputs, (equation, *callers))
            elif self._platform and (body := _jax.branch_for(equation, self._platform)):
                outputs = self.inline(body, inputs[1:], (equation, *callers))
            elif self._platform and (function := _jax.definition_of(equation, self._platform)):
                body = self.trace(function, inputs, (equation, *callers))
                outputs = self.inline(body, inputs, (equation, *callers))
            elif self._is_on_mesh and not region_in(callers) and can_be_inlined(equation):
                outputs = self._inline_region(equation, inputs, (equation, *callers))
            elif function := leaner_equivalent(equation, bool(inputs) and self._is_zero(inputs[0])):
                body = self.trace(function, inputs, (equation, *callers))
                outputs = self.inline(body, inputs, (equation, *callers), verbatim=True)
            else:
                outputs = self._add(equation, inputs, callers)
            env.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def define(
        self,
        function: Callable[[dict[Value, Any]], Sequence[Any]],
        inputs: Iterable[Value],
        outputs: Sequence[Value],
        origins: tuple[core.JaxprEqn, ...],
    ) -> list[Value]:
        """Adds a function of the inputs' arrays, whose first results become these outputs.
        Returns its other results."""
        inputs, first = list(dict.fromkeys(inputs)), len(self.ops)

        def of_arrays(*arrays: Any) -> Sequence[Any]:
            return function(dict(zip(inputs, arrays, strict=True)))

        jaxpr = self.trace(of_arrays, inputs, origins)
        results = self.distinct_results(self.inline(jaxpr, inputs, origins, verbatim=True), inputs)
        renamed: dict[Any, Value] = dict(zip(results, outputs, strict=False))
        for number, op in enumerate(self.ops[first:], first):
            operands = (renamed.get(x, x) if isinstance(x, Value) else x for x in op.operands)
            made = (renamed.get(value, value) for value in op.outputs)
            self.ops[number] = replace(op, operands=tuple(operands), outputs=tuple(made))
        return list(results[len(outputs) :])

    def distinct_results(
        self, results: Sequence[Operand], arguments: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Copies literals, arguments and repeats, since each result needs a buffer of its own."""
        taken = {*arguments, *self._constants}
        distinct = []
        for result in results:
            if not isinstance(result, Value) or result in taken:
                self.ops.append(Op(None, (result,), (self.new_value(self.aval_of(result)),)))
                result = self.ops[-1].outputs[0]
            taken.add(result)
            distinct.append(result)
        return tuple(distinct)

    def _inline_region(
        self, region: core.JaxprEqn, inputs: Sequence[Operand], callers: tuple[core.JaxprEqn, ...]
    ) -> list[Operand]:
        def cross(direction: core.Primitive, operand: Operand, spec: Any, var: Any) -> Operand:
            equation = border(region, direction, spec)
            # Autodiff hands residuals from one region to the next. Their scans must see each other.
            left = (
                self._left.get(operand)
                if direction is ENTER and isinstance(operand, Value)
                else None
            )
            if left and left[:2] == (equation.params, var.aval):
                return left[2]
            value = self.new_value(var.aval)
            self.ops.append(Op(equation, (operand,), (value,), callers))
            if direction is LEAVE:
                self._left[value] = equation.params, self.aval_of(operand), operand
            return value

        body, parameters = region.params["jaxpr"], region.params
        entered = list(map(partial(cross, ENTER), inputs, parameters["in_specs"], body.invars))
        outputs = self.inline(body, entered, callers)
        return list(map(partial(cross, LEAVE), outputs, parameters["out_specs"], region.outvars))

    def _add(
        self,
        equation: core.JaxprEqn,
        inputs: tuple[Operand, ...],
        callers: tuple[core.JaxprEqn, ...],
    ) -> Sequence[Operand]:
        outputs = tuple([self.new_value(var.aval) for var in equation.outvars])
        name = equation.primitive.name
        if name == "broadcast_in_dim" and self._is_zero(inputs[0]):
            self._zeros.add(outputs[0])
        elif name in ("max", "gt") and isinstance(inputs[0], Value) and _is_literal_zero(inputs[1]):
            # `x > 0` becomes `max(x, 0) > 0`, so that a ReLU's gradient doesn't keep its input.
            if name == "max":
                self._rectified[inputs[0]] = outputs[0]
            else:
                inputs = self._rectified.get(inputs[0], inputs[0]), inputs[1]
        self.ops.append(Op(equation, inputs, outputs, callers, platform=self._platform))
        return outputs

    def _is_zero(self, operand: Operand) -> bool:
        return operand in self._zeros if isinstance(operand, Value) else _is_literal_zero(operand)


def _is_literal_zero(operand: Operand) -> bool:
    return (
        isinstance(operand, core.Literal)
        and jax.dtypes.issubdtype(operand.aval.dtype, np.number)  # type: ignore[attr-defined]
        and operand.val == 0
        and not np.signbit(np.real(operand.val))
    )


def _alias_donations(
    avals: Sequence[Any],
    shardings: Mapping[Value, Any],
    donors: Sequence[Value],
    results: Sequence[Value],
) -> dict[Value, Value]:
    """Gives each result the first donated argument of its shape and type, as `jax.jit` does."""

    def kind(value: Value) -> Any:
        aval = avals[value]
        if not isinstance(aval, jax.core.ShapedArray):
            return value
        shards = value in shardings and shardings[value].devices_indices_map(aval.shape)
        return aval.shape, aval.dtype, repr(shards)

    waiting: dict[Any, deque[Value]] = defaultdict(deque)
    for donor in donors:
        waiting[kind(donor)].append(donor)
    return {result: waiting[kind(result)].popleft() for result in results if waiting[kind(result)]}
