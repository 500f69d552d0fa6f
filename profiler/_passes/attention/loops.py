"""Fuses attention in a step, and in the bodies of its loops and branches.

A scan of layers stacks the weights for the scan of its gradient, so the second body has only half
of attention. It is made to compute the weights again, and then each body is matched by itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import _jax
from ..._ir import (
    CHEAP,
    VIEWS,
    Builder,
    Graph,
    Op,
    Ports,
    Saving,
    Value,
    bodies_of,
    evaluate,
    jaxprs_of,
    needed_ops,
    with_jaxprs,
    without_dead_code,
)
from ..scans import Checkpoints, ScanPair, remat_scans, scan_pairs
from ..sink import sink_chains
from .dataflow import Dataflow
from .match import attentions_in, may_attend
from .rewrite import IsSupported, fuse_in, supported_call


def fuse_attention(graph: Graph, is_supported: IsSupported) -> Graph:
    """Returns the same graph if there is nothing to fuse."""
    if graph.mesh:
        return graph
    graph = fuse_in(graph, is_supported)
    for old in list(filter(_may_attend_inside, graph.ops)):
        if loop := _successor(graph, old):
            pair = _pair_from(graph, loop)
            fused = _fused_in_pair(graph, pair, is_supported) if pair else None
            graph = fused or _fused_in_loop(graph, loop, is_supported) or graph
    return graph


def _may_attend_inside(op: Op) -> bool:
    bodies = bodies_of(op)
    if not all(body.holds_only_arrays for body in bodies):
        return False
    return any(may_attend(body) or any(map(_may_attend_inside, body.ops)) for body in bodies)


def _successor(graph: Graph, loop: Op) -> Op | None:
    """The loop's counterpart in a rewritten graph, where its outputs still have their numbers."""
    makers = (graph.makers[value] for value in loop.outputs if value in graph.makers)
    return next((op for op in makers if op.name == loop.name), None)


def _pair_from(graph: Graph, loop: Op | None) -> ScanPair | None:
    return next((pair for pair in scan_pairs(graph) if pair.forward.op is loop), None)


def _fused_in_loop(graph: Graph, loop: Op, is_supported: IsSupported) -> Graph | None:
    sunk = _with_masks_inside(graph, [loop])
    new, savings = _with_fused_bodies(sunk, loop, is_supported)
    return replace(new, savings=(*graph.savings, *savings)) if savings else None


def _fused_in_pair(graph: Graph, old: ScanPair, is_supported: IsSupported) -> Graph | None:
    """None unless both bodies get the kernel."""
    new = _with_masks_inside(graph, [old.forward.op, old.backward.op])
    if not (pair := _pair_from(new, _successor(new, old.forward.op))):
        return None
    (body,) = _bodies_with_constants(new, pair.forward.op)
    if (saved := _saved_without_weights(body, pair, is_supported)) is None:
        return None
    new = remat_scans(new, [Checkpoints(pair, saved)])
    new, forward = _with_fused_bodies(new, old.forward.op, is_supported)
    new, backward = _with_fused_bodies(new, old.backward.op, is_supported)
    if not (forward and backward):
        return None
    stacked = (saving._replace(size=saving.size * pair.forward.length) for saving in forward)
    return replace(new, savings=(*graph.savings, *stacked))


def _saved_without_weights(
    body: Graph, pair: ScanPair, is_supported: IsSupported
) -> frozenset[Value] | None:
    """What the scan should save: its residuals, less those inside attention. None if there are no
    such residuals."""
    attentions = [
        found for found in attentions_in(body) if supported_call(body, found, is_supported)
    ]
    inside = {attention.scores.outputs[0] for attention in attentions}
    results = {op for attention in attentions for op in attention.results}
    for op in body.ops:
        if op not in results and not inside.isdisjoint(op.inputs):
            inside.update(op.outputs)
    residuals = set(pair.residuals.values())
    if inside.isdisjoint(residuals):
        return None
    # From JAX 0.12, a mask is stacked even if it is the same in each iteration.
    invariant = {*pair.forward.consts, *body.constants}
    for op in body.ops:
        if op.name in CHEAP and invariant.issuperset(op.inputs):
            invariant.update(op.outputs)
    saved = residuals - inside - invariant
    saved.update(value for op in body.ops if not op.is_repeatable for value in op.outputs)
    # The second body has to see that a float32 operand was cast from 16 bits.
    for attention in attentions:
        factors = [value for op in (attention.scores, *attention.results) for value in op.inputs]
        for operand, _ in attention.arrays.values():
            made = _made_cheaply(body, operand, factors)
            saved = (saved - made) | {operand} if saved & made else saved
    return pair.needed_of(saved)


def _made_cheaply(body: Graph, source: Value, wanted: Sequence[Value]) -> set[Value]:
    """The values that cheap work makes from `source` on the way to the wanted ones."""
    made = {source}
    for op in needed_ops([op for op in body.ops if op.name in CHEAP], wanted):
        if not made.isdisjoint(op.inputs):
            made.update(op.outputs)
    return made


def _with_masks_inside(graph: Graph, loops: Sequence[Op]) -> Graph:
    """Sinks masks and constants into the loops. Autodiff hoists them out of a scan, whose body
    would then see only arguments."""
    flow, movable, chains = Dataflow(graph), [], {}
    for op in graph.ops:
        is_mask = op.name in VIEWS | {"and"} and graph.avals[op.outputs[0]].dtype == np.bool
        if is_mask or any(map(flow.is_constant, op.outputs)):
            movable.append(op)
    for loop in loops:
        constants = loop.operands[: Ports.of(loop).carried.start]
        if chain := needed_ops(movable, (x for x in constants if isinstance(x, Value))):
            chains[loop] = chain
    return sink_chains(graph, chains) if chains else graph


def _bodies_with_constants(graph: Graph, loop: Op) -> list[Graph]:
    """The loop's bodies, in which each argument that is a constant outside counts as a constant."""
    ports, bodies = Ports.of(loop), []
    for body, numbers in zip(bodies_of(loop), ports.arguments, strict=True):
        constants = dict(body.constants)
        for argument, number in zip(body.arguments, numbers, strict=True):
            if number >= ports.carried.start:
                continue
            if not isinstance(operand := loop.operands[number], Value):
                constants[argument] = operand.val
            elif operand in graph.constants:
                constants[argument] = graph.constants[operand]
        bodies.append(replace(body, constants=constants))
    return bodies


def _with_fused_bodies(
    graph: Graph, old: Op, is_supported: IsSupported
) -> tuple[Graph, list[Saving]]:
    if not (loop := _successor(graph, old)):
        return graph, []
    jaxprs, savings = list(jaxprs_of(loop)), list[Saving]()
    for number, body in enumerate(_bodies_with_constants(graph, loop)):
        if (fused := fuse_attention(body, is_supported)) is not body:
            with _jax.equation_context(loop.equation, None, body.avals):
                jaxprs[number] = _jax.retraced(jaxprs[number], partial(_run, fused))
            savings += fused.savings
    if not savings:
        return graph, []
    builder = Builder(graph)
    builder.ops = [with_jaxprs(op, jaxprs) if op is loop else op for op in graph.ops]
    builder.ops = without_dead_code(builder.ops, graph.results)
    return builder.finish(graph), savings


def _run(body: Graph, *arguments: Any) -> list[Any]:
    env = {**body.constants, **dict(zip(body.arguments, arguments, strict=True))}
    ops = [
        replace(op, equation=op.equation and _jax.inlined(op.equation, op.callers))
        for op in body.ops
    ]
    evaluate(ops, env)
    return [_jax.typed_as(body.avals[value], env[value]) for value in body.results]
