"""Unrolls a scan, together with those that read what it stacks, such as that of its gradient."""

from collections.abc import Callable, Container
from typing import Any

import jax
from jax import lax

from ... import _jax
from ..._ir import CHEAP, Builder, Graph, Op, Operand, Scan, Value, bodies_of, operations_run

_MOST_ITERATIONS, _MOST_OPS = 128, 30_000


def unroll_over_large_values(graph: Graph, most_bytes: int) -> Graph:
    """Unrolls the short scans that read large values, if a large array is streamed. A scan needs
    its operands whole, which a streamed stack of weights must never be."""
    if not any(graph.sizes[value] > most_bytes for value in graph.streamed):
        return graph
    large = {v for v, size in enumerate(graph.sizes) if size > most_bytes} - graph.given
    scans = {op for op in _short_scans(graph, _MOST_OPS) if not large.isdisjoint(op.inputs)}
    return unroll_scans(graph, scans) if scans else graph


def unroll_over_streamed_stacks(graph: Graph, least_bytes: int) -> tuple[Graph, set[Value]]:
    """Unrolls the scans over streamed arrays, if those take over `least_bytes` together. Also
    returns all that those scans run over or stack."""
    from_host, scans, stacks = set(graph.streamed), set[Op](), set[Value]()
    for op in graph.ops:
        if op.name in CHEAP and not from_host.isdisjoint(op.inputs):
            from_host.update(op.outputs)
        elif op.name == "scan":
            scan = Scan(op)
            if not from_host.isdisjoint(scan.xs.values()):
                scans.add(op)
                stacks.update(scan.xs.values(), scan.ys)
    if graph.bytes_of(stacks & from_host) <= least_bytes:
        return graph, set()
    if not scans <= _short_scans(graph, _MOST_OPS):
        return graph, set()
    return unroll_scans(graph, scans), stacks


def unroll_short_scans(graph: Graph, effort: float) -> Graph:
    """Unrolls them at any depth, so that each iteration's values can be evicted one by one."""
    # Unrolling a scan brings out those in its body.
    while scans := _short_scans(graph, effort * _MOST_OPS):
        graph = unroll_scans(graph, scans)
    return graph


def _short_scans(graph: Graph, most_ops: float) -> set[Op]:
    """The scans of few iterations. Empty if unrolling them all would give over `most_ops`."""
    runs = {}
    for op in graph.ops:
        is_scan = op.name == "scan" and all(body.holds_only_arrays for body in bodies_of(op))
        if op.equation and is_scan and 0 < op.equation.params["length"] <= _MOST_ITERATIONS:
            runs[op] = operations_run(op.equation)
    return set(runs) if sum(runs.values()) <= most_ops else set()


def unroll_scans(graph: Graph, scans: Container[Op]) -> Graph:
    builder, rows = Builder(graph), dict[Value, list[Operand]]()
    for op in graph.ops:
        if op.equation and op.name == "scan":
            xs = _jax.scan_operands(op.equation, op.operands)[2]
            if op in scans or any(isinstance(x, Value) and x in rows for x in xs):
                rows |= _add_iterations(builder, op, rows)
                continue
        builder.ops.append(op)
    return builder.finish(graph)


def _add_iterations(
    builder: Builder, op: Op, rows: dict[Value, list[Operand]]
) -> dict[Value, list[Operand]]:
    """Defines the scan's outputs anew. Returns the rows of each that it stacks."""
    assert op.equation
    parameters, traced = op.equation.params, dict[Any, _jax.Jaxpr]()

    def call(function: Callable[..., Any], *operands: Operand) -> Operand:
        key = function, *map(builder.aval_of, operands)
        if key not in traced:
            traced[key] = builder.trace(function, operands, op.origins)
        return builder.inline(traced[key], operands, op.origins, verbatim=True)[0]

    def row(x: Operand, index: int) -> Operand:
        if isinstance(x, Value) and x in rows:
            return rows[x][index]
        return call(_row, x, builder.index(index))

    consts, carry, xs = _jax.scan_operands(op.equation, op.operands)
    indices, made = range(parameters["length"]), {}
    for index in reversed(indices) if parameters["reverse"] else indices:
        operands = (*consts, *carry, *(row(x, index) for x in xs))
        outputs = builder.inline(parameters["jaxpr"], operands, op.origins)
        carry, made[index] = outputs[: len(carry)], outputs[len(carry) :]

    for last, final in zip(carry, op.outputs, strict=False):
        builder.ops.append(Op(None, (last,), (final,), op.origins))
    stacked = {}
    for number, y in enumerate(op.outputs[len(carry) :]):
        stacked[y] = [made[index][number] for index in indices]
        # The stack is dead code if nothing reads it whole.
        call(_stack, *stacked[y])
        builder.ops[-1].outputs = (y,)
    return stacked


def _row(stacked: jax.Array, index: jax.Array) -> jax.Array:
    return lax.squeeze(lax.dynamic_slice_in_dim(stacked, index, 1), (0,))


def _stack(*rows: jax.Array) -> jax.Array:
    return lax.concatenate([lax.expand_dims(row, (0,)) for row in rows], 0)
