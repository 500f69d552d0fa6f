"""Code sinking: moves the making of large values into the loops and branches that read them.

A body gets its operands whole. So a matrix of costs that is computed once, before the loop, can be
tiled only if each iteration computes it anew. The planner tries that beside leaving it where it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .. import _jax
from .._ir import (
    LOOPS,
    Builder,
    Graph,
    Op,
    Ports,
    Saving,
    Value,
    bind_bodies,
    evaluate,
    jaxprs_of,
    needed_ops,
    once_per_graph,
    read,
    without_dead_code,
)


@once_per_graph
def sink_into_bodies(graph: Graph, most_bytes: int, left_out: frozenset[Op]) -> Graph:
    """Sinks the values above `most_bytes` into all loops but `left_out`. Returns the same graph if
    there are none."""
    chains = {}
    for op in graph.ops:
        if op.name in LOOPS and op not in left_out:
            chain = _chain_for(graph, op, most_bytes)
            if chain:
                chains[op] = chain
    return sink_chains(graph, chains) if chains and not graph.mesh else graph


def sink_chains(graph: Graph, chains: Mapping[Op, Sequence[Op]]) -> Graph:
    """Moves each chain, which makes some of a loop's constants, into that loop's bodies. The loop's
    outputs keep their numbers."""
    builder, savings = Builder(graph), list(graph.savings)
    for op in graph.ops:
        if op in chains:
            made = {value for moved in chains[op] for value in moved.outputs}
            shared = [*_constants(op), *(value for moved in chains[op] for value in moved.inputs)]
            shared = [value for value in dict.fromkeys(shared) if value not in made]
            run = partial(_run, op, chains[op], shared)
            builder.define(run, [*shared, *op.inputs], op.outputs, op.origins)
            savings.append(Saving("recompute", 0, op, len(chains[op])))
        else:
            builder.ops.append(op)
    builder.ops = without_dead_code(builder.ops, graph.results)
    return builder.finish(replace(graph, savings=tuple(savings)))


def _chain_for(graph: Graph, loop: Op, most_bytes: int) -> list[Op]:
    """The operations that make the loop's large constants from small values and from arguments."""
    movable, made = [], set[Value]()
    for op in graph.ops[: graph.ops.index(loop)]:
        large = {value for value in op.outputs if graph.sizes[value] > most_bytes}
        sources = (v for v in op.inputs if graph.sizes[v] > most_bytes and v not in graph.given)
        can_move = op.is_repeatable and (op.name not in LOOPS or _branches_alike(op, loop))
        if large and can_move and made.issuperset(sources):
            movable.append(op)
            made |= large
    return needed_ops(movable, made.intersection(_constants(loop)))


def _constants(loop: Op) -> list[Value]:
    return [x for x in loop.operands[: Ports.of(loop).carried.start] if isinstance(x, Value)]


def _branches_alike(first: Op, second: Op) -> bool:
    """Whether both are a `cond` on the same index, as a `cond` and its gradient are."""
    if not first.name == second.name == "cond" or len(jaxprs_of(first)) != len(jaxprs_of(second)):
        return False
    return isinstance(first.operands[0], Value) and first.operands[0] == second.operands[0]


def _run(loop: Op, chain: Sequence[Op], inputs: Sequence[Value], env: Mapping[Value, Any]) -> Any:
    ports = Ports.of(loop)

    def run_body(number: int, shared: Any, carry: Any, xs: Any) -> list[Any]:
        inner = dict(zip(inputs, shared[loop.name == "cond" :], strict=True))
        for op in chain:
            if op.name == "cond":
                operands = [read(inner, x) for x in op.operands[1:]]
                outputs = _jax.as_function(jaxprs_of(op)[number])(*operands)
                inner.update(zip(op.outputs, outputs, strict=True))
            else:
                evaluate([op], inner)
        known = [*(read(inner, x) for x in loop.operands[: ports.carried.start]), *carry, *xs]
        arguments = [known[operand] for operand in ports.arguments[number]]
        return _jax.as_function(jaxprs_of(loop)[number])(*arguments)

    index = [read(env, loop.operands[0])] if loop.name == "cond" else []
    carry = [read(env, loop.operands[number]) for number in ports.carried]
    xs = [read(env, loop.operands[number]) for number in ports.sliced]
    bodies = [partial(run_body, number) for number in range(len(ports.arguments))]
    return bind_bodies(loop, bodies, [*index, *(env[value] for value in inputs)], carry, xs)
