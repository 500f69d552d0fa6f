"""A step's jaxpr as one flat list of operations on numbered values."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .. import _jax

Value = int
Operand = Value | core.Literal

_MOST_SMALL_BYTES = 64 << 10


@dataclass(frozen=True, eq=False)
class Op:
    equation: core.JaxprEqn | None
    """Gives the primitive and its parameters. Without one, the operation is a copy."""
    operands: tuple[Operand, ...]
    outputs: tuple[Value, ...]
    callers: tuple[core.JaxprEqn, ...] = ()
    """The calls that it was inlined from, innermost first."""

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Value))

    @property
    def name(self) -> str:
        return self.equation.primitive.name if self.equation else "copy"

    @property
    def has_effects(self) -> bool:
        return bool(self.equation and self.equation.effects)

    def describe(self) -> str:
        equations = [self.equation, *self.callers] if self.equation else []
        line = next(filter(None, map(_jax.source_line, equations)), None)
        gradient = "gradient " if any(map(_jax.is_gradient, equations)) else ""
        return f"{gradient}{self.name}" + (f" at {line}" if line else "")


@dataclass(frozen=True, eq=False)
class Graph:
    avals: tuple[Any, ...]
    ops: tuple[Op, ...]
    arguments: tuple[Value, ...]
    constants: Mapping[Value, Any]
    """The arrays that the step closes over."""
    results: tuple[Value, ...]
    """All different, and each made by an operation."""
    overwrites: Mapping[Value, Value]
    """For a result, the donated argument whose memory it takes."""

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.avals))

    @cached_property
    def given(self) -> frozenset[Value]:
        """What is there before the step starts, and holds its memory to the end."""
        return frozenset((*self.arguments, *self.constants))

    @cached_property
    def argument_bytes(self) -> int:
        return sum(self.sizes[value] for value in self.arguments)

    @cached_property
    def given_bytes(self) -> int:
        return sum(self.sizes[value] for value in self.given)

    @cached_property
    def new_bytes(self) -> tuple[int, ...]:
        """What each value adds to the given bytes while it is live."""
        return tuple(
            0 if value in self.given or value in self.overwrites else size
            for value, size in enumerate(self.sizes)
        )

    @cached_property
    def small_bytes(self) -> int:
        """A value up to this size isn't worth a decision: it is simply kept."""
        return min(_MOST_SMALL_BYTES, max(self.sizes, default=0) // 256)

    @cached_property
    def holds_only_arrays(self) -> bool:
        """A mutable reference or a token can't pass from one executable to another."""
        return all(isinstance(aval, jax.core.ShapedArray) for aval in self.avals)

    def is_small(self, value: Value) -> bool:
        return self.sizes[value] <= self.small_bytes


def size_of(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def flatten(jaxpr: _jax.Jaxpr, donated: Sequence[bool]) -> Graph:
    """Inlines calls and drops dead code. A loop or a branch stays one operation."""
    builder = _Builder()
    arguments = tuple(builder.new_value(var.aval) for var in _jax.opened(jaxpr)[0].invars)
    results = builder.own_results(builder.inline(jaxpr, arguments, ()), arguments)
    ops = _live_ops(builder.ops, results)
    used = {value for op in ops for value in op.inputs}
    donors = [value for value, gives in zip(arguments, donated, strict=True) if gives]
    return Graph(
        tuple(builder.avals),
        ops,
        arguments,
        {value: array for value, array in builder.constants.items() if value in used},
        results,
        _pair(builder.avals, donors, results),
    )


def with_copied_results(graph: Graph, results: Sequence[Value]) -> Graph:
    """Ends the step with a copy of each of these, which becomes the result in its place."""
    copies = {value: len(graph.avals) + index for index, value in enumerate(results)}
    return replace(
        graph,
        avals=graph.avals + tuple(graph.avals[value] for value in copies),
        ops=graph.ops + tuple(Op(None, (value,), (copy,)) for value, copy in copies.items()),
        results=tuple(copies.get(value, value) for value in graph.results),
        overwrites={copies.get(new, new): old for new, old in graph.overwrites.items()},
    )


class _Builder:
    def __init__(self) -> None:
        self.avals: list[Any] = []
        self.ops: list[Op] = []
        self.constants: dict[Value, Any] = {}
        self._constant_values: dict[int, Value] = {}
        self._rectified: dict[Value, Value] = {}

    def new_value(self, aval: Any) -> Value:
        self.avals.append(aval)
        return len(self.avals) - 1

    def inline(
        self, closed: _jax.Jaxpr, operands: Sequence[Operand], callers: tuple[core.JaxprEqn, ...]
    ) -> list[Operand]:
        jaxpr, constants = _jax.opened(closed)
        env: dict[core.Var, Operand] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, array in zip(jaxpr.constvars, constants, strict=True):
            env[var] = self._constant(array, var.aval)

        def read(atom: Any) -> Operand:
            if not isinstance(atom, core.Literal):
                return env[atom]
            return self._constant(atom.val, atom.aval) if np.ndim(atom.val) else atom

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if (body := _jax.called_jaxpr(equation)) is not None:
                outputs: Sequence[Operand] = self.inline(body, inputs, (equation, *callers))
            else:
                outputs = made = tuple(self.new_value(var.aval) for var in equation.outvars)
                self.ops.append(self._mask_from_output(Op(equation, inputs, made, callers)))
            env.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def own_results(
        self, results: Sequence[Operand], arguments: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Copies literals, arguments and repeats, since each result has its own block."""
        taken = {*arguments, *self.constants}
        owned = []
        for result in results:
            if not isinstance(result, Value) or result in taken:
                aval = self.avals[result] if isinstance(result, Value) else result.aval
                self.ops.append(Op(None, (result,), (self.new_value(aval),)))
                result = self.ops[-1].outputs[0]
            taken.add(result)
            owned.append(result)
        return tuple(owned)

    def _constant(self, array: Any, aval: Any) -> Value:
        if id(array) not in self._constant_values:
            value = self._constant_values[id(array)] = self.new_value(aval)
            self.constants[value] = array
        return self._constant_values[id(array)]

    def _mask_from_output(self, op: Op) -> Op:
        """Turns `x > 0` into `max(x, 0) > 0`, so that a ReLU's gradient doesn't keep its input."""
        if op.name not in ("max", "gt"):
            return op
        value, bound = op.operands
        if not isinstance(value, Value) or isinstance(bound, Value) or bound.val != 0:
            return op
        if op.name == "max":
            self._rectified[value] = op.outputs[0]
            return op
        return replace(op, operands=(self._rectified.get(value, value), bound))


def _live_ops(ops: Sequence[Op], results: Sequence[Value]) -> tuple[Op, ...]:
    needed, live = set(results), []
    for op in reversed(ops):
        if op.has_effects or needed.intersection(op.outputs):
            needed.update(op.inputs)
            live.append(op)
    return tuple(reversed(live))


def _pair(
    avals: Sequence[Any], donors: Sequence[Value], results: Sequence[Value]
) -> dict[Value, Value]:
    """Gives each result the first donated argument of its shape and type, as `jax.jit` does."""

    def kind(value: Value) -> Any:
        aval = avals[value]
        return (aval.shape, aval.dtype) if isinstance(aval, jax.core.ShapedArray) else value

    waiting: dict[Any, deque[Value]] = defaultdict(deque)
    for donor in donors:
        waiting[kind(donor)].append(donor)
    return {result: waiting[kind(result)].popleft() for result in results if waiting[kind(result)]}
