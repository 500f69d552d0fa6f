"""Analyses a step on the whole batch, and inlines the loops that hide a sum over it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ... import _jax
from ..._ir import Builder, Graph, Op, Value, flatten, operations_run, pruned, without_dead_code
from ..._passes import select_among_branches
from ..._passes.scans import unroll_scans
from .axes import BatchAxis
from .errors import UnsplittableError
from .flow import Flow
from .opaque import OpaqueOperations
from .scopes import is_backward, is_differentiated
from .step_writer import SAME, Microbatch, write_microbatch
from .sums import Sums

_MOST_UNROLLED_OPS = 30_000
_PRIMES = 1009, 1013, 1019, 1021, 1031, 1033


class Batch:
    def __init__(self, trace: Callable[[int], _jax.Jaxpr], batch_size: int, states: int) -> None:
        """`trace` gives the step for a size of batch. Its arguments are so many leaves of state,
        the batch's leaves and the number of a microbatch, and its first results the new state."""
        self._states, self._size = states, batch_size
        self._graph = graph = _tidied(flatten(trace(batch_size)))
        if not any(map(is_backward, graph.ops)):
            raise UnsplittableError.because(
                "it takes no gradient outside a loop",
                "Give it a step that calls jax.grad or jax.value_and_grad, and updates its state.",
            )
        lengths = {length for aval in graph.avals for length in aval.shape if length}
        self.prime = next((p for p in _PRIMES if all(n % p for n in lengths)), _PRIMES[-1])
        """At this size of microbatch, a value's shape shows whether it grows with the examples."""
        self._opaque = OpaqueOperations(trace, batch_size, self.prime)
        # An axis of length 1 comes and goes without a trace, and needs no following.
        self._sums = self._analysed(graph) if batch_size > 1 else None

    @property
    def has_statistics(self) -> bool:
        return bool(self._sums and self._sums.statistics)

    def microbatch(self, size: int, parts: int) -> Microbatch:
        if not self._sums:
            return _as_one_microbatch(self._graph, self._states)
        return write_microbatch(self._sums, size, parts)

    def _analysed(self, graph: Graph) -> Sums:
        while True:
            try:
                return self._analyse(graph)
            except UnsplittableError as error:
                if not error.loop or not (inlined := _inlined(graph, error.loop, error.output)):
                    raise
                graph = _tidied(inlined)

    def _analyse(self, graph: Graph) -> Sums:
        leaves = len(graph.arguments) - self._states - 1
        axes = [None] * self._states + [BatchAxis(0)] * leaves + [None]
        flow = Flow(graph, axes, self._size, self._opaque)
        for result in filter(flow.axes.__contains__, graph.results):
            raise UnsplittableError.because(
                f"the {flow.makers[result].describe()} gives a value for each example to the "
                "update or the caller",
                "Return and update from sums or means over the batch only.",
            )
        flow.propagate_backwards()
        return Sums(flow, _trained_leaves(graph, self._states))


def _tidied(graph: Graph) -> Graph:
    """Drops dead code, and barriers, which would tie together all that passes them."""
    ops: list[Op] = []
    for op in graph.ops:
        if op.name == "optimization_barrier":
            pairs = zip(op.operands, op.outputs, strict=True)
            ops += [Op(None, (operand,), (output,), op.origins) for operand, output in pairs]
        else:
            ops.append(op)
    return replace(graph, ops=tuple(without_dead_code(ops, graph.results)))


def _trained_leaves(graph: Graph, states: int) -> list[Value]:
    after_gradient: set[Value] = set()
    for op in graph.ops:
        if not after_gradient.isdisjoint(op.inputs) or is_backward(op):
            after_gradient.update(op.outputs)
    return [leaf for leaf in range(states) if graph.results[leaf] in after_gradient]


def _inlined(graph: Graph, loop: Op, output: Value | None) -> Graph | None:
    """Gives a count that a loop carries a loop of its own, or else inlines the loop, if it can."""
    assert loop.equation
    builder, at = Builder(graph), graph.ops.index(loop)
    alone = loop if output is None or loop.has_effects else pruned(loop, {output})
    if output is not None and len(alone.outputs) < len(loop.outputs):

        def others(op: Op, kept: Sequence[Value]) -> Op:
            outputs = (v if v in kept else builder.new_value(graph.avals[v]) for v in op.outputs)
            return replace(op, outputs=tuple(outputs))

        rest = [value for value in loop.outputs if value != output]
        builder.ops += [*graph.ops[:at], others(alone, [output]), others(loop, rest)]
    elif loop.name == "cond" and not loop.has_effects:
        builder.ops += graph.ops[:at]
        select_among_branches(loop, builder)
    elif loop.name == "scan" and operations_run(loop.equation) <= _MOST_UNROLLED_OPS:
        return unroll_scans(graph, {loop})
    else:
        return None
    builder.ops += graph.ops[at + 1 :]
    return builder.finish(graph)


def _as_one_microbatch(graph: Graph, states: int) -> Microbatch:
    """For a batch of one. The update is what follows the gradients and isn't differentiated."""
    builder, totals, wholes = Builder(graph), dict[Value, str](), dict[Value, Value]()
    from_batch, after_gradient = set(graph.arguments[states:]), set[Value]()
    updated: set[Value] = set()
    for op in graph.ops:
        follows_gradient = not after_gradient.isdisjoint(op.inputs)
        if not updated.isdisjoint(op.inputs) or (follows_gradient and not is_differentiated(op)):
            operands = (wholes.get(x, x) if isinstance(x, Value) else x for x in op.operands)
            builder.ops.append(replace(op, operands=tuple(operands)))
            updated.update(op.outputs)
            continue
        builder.ops.append(op)
        for value in () if from_batch.isdisjoint(op.inputs) else op.outputs:
            from_batch.add(value)
            if follows_gradient or is_backward(op):
                after_gradient.add(value)
            total, wholes[value] = (builder.new_value(graph.avals[value]) for _ in range(2))
            builder.ops.append(Op(None, (value,), (total,), op.origins))
            builder.ops.append(Op(None, (total,), (wholes[value],), op.origins))
            totals[total] = SAME
    results = tuple(wholes.get(value, value) for value in graph.results)
    graph = builder.finish(replace(graph, results=results, returned=results))
    made = (value for op in graph.ops for value in op.outputs)
    return Microbatch(graph, {value: SAME for value in made if value in totals}, {})
