"""One view of `scan`, `while_loop` and `cond`: bodies that share operands, and may carry some."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax import lax

from ... import _jax
from ..._ir import Graph, Op, Value, flatten

BodyFunction = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]
"""Of the operands that stay the same, the carry, and one slice of what is scanned over."""


@dataclass(frozen=True, eq=False)
class Body:
    graph: Graph
    operands: Sequence[int]
    """For each of its arguments, the number of the loop's operand."""
    is_predicate: bool = False
    """The results of any other stand for the loop's outputs."""


@dataclass(frozen=True, eq=False)
class Loop:
    op: Op
    bodies: Sequence[Body]
    carried: range
    """The operands that the first outputs take over from."""
    sliced: range

    @classmethod
    def of(cls, op: Op) -> "Loop":
        assert op.equation
        parameters, count = op.equation.params, len(op.operands)
        graph_of, none = partial(flatten, callers=op.origins), range(count, count)
        if op.name == "cond":
            branches = [Body(graph_of(own), range(1, count)) for own in parameters["branches"]]
            return cls(op, branches, none, none)
        if op.name == "scan":
            consts, carry, _ = map(len, _jax.scan_operands(op.equation, op.operands))
            body = Body(graph_of(parameters["jaxpr"]), range(count))
            return cls(op, [body], range(consts, consts + carry), range(consts + carry, count))
        first = parameters["cond_nconsts"]
        carried = range(first + parameters["body_nconsts"], count)
        predicate = Body(graph_of(parameters["cond_jaxpr"]), [*range(first), *carried], True)
        body = Body(graph_of(parameters["body_jaxpr"]), range(first, count))
        return cls(op, [predicate, body], carried, none)

    def is_stacked(self, output: int) -> bool:
        return self.op.name == "scan" and output >= len(self.carried)

    def only_accumulates(self) -> bool:
        """Whether each carry of a scan is a running sum that nothing else in the body reads."""
        graph = self.bodies[0].graph
        for operand, result in zip(self.carried, graph.results, strict=False):
            total: Value = graph.arguments[operand]
            while True:
                readers = [op for op in graph.ops for value in op.inputs if value == total]
                if total == result and not readers:
                    break
                if len(readers) != 1 or readers[0].name not in ("add", "add_any", "copy"):
                    return False
                (total,) = readers[0].outputs
        return True

    def bind(
        self, functions: Sequence[BodyFunction], shared: list[Any], carry: list[Any], xs: list[Any]
    ) -> Sequence[Any]:
        """The same loop with other bodies. A branch's index is the first of `shared`."""
        equation = self.op.equation
        assert equation
        if self.op.name == "scan":

            def iteration(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
                results = functions[0](shared, carry, x)
                return results[: len(carry)], results[len(carry) :]

            options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
            carry, ys = lax.scan(iteration, carry, xs, **options)
            return [*carry, *ys]
        # `lax` takes neither a predicate for each example nor a branch for each platform.
        jaxprs = [jax.make_jaxpr(partial(_unsliced, own))(shared, carry) for own in functions]
        if self.op.name == "cond":
            return _jax.bind_with(equation, [shared[0], *shared], {"branches": tuple(jaxprs)})
        changes: dict[str, Any] = {"cond_jaxpr": jaxprs[0], "body_jaxpr": jaxprs[1]}
        changes |= dict.fromkeys(("cond_nconsts", "body_nconsts"), len(shared))
        return _jax.bind_with(equation, [*shared, *shared, *carry], changes)


def _unsliced(function: BodyFunction, shared: list[Any], carry: list[Any]) -> list[Any]:
    return function(shared, carry, [])


def pruned(op: Op, needed: set[Value]) -> Op:
    """A scan or a branch without the work, operands and outputs that these don't need."""
    if not op.equation or op.name not in ("scan", "cond"):
        return op
    equation, operands, outputs = _jax.pruned(op.equation, [v in needed for v in op.outputs])
    return replace(
        op,
        equation=equation,
        operands=tuple(op.operands[number] for number in operands),
        outputs=tuple(op.outputs[number] for number in outputs),
    )


def without_dead_code(ops: Sequence[Op], results: Sequence[Value]) -> list[Op]:
    """Inside loops too."""
    needed, live = set(results), []
    for op in reversed(ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            live.append(pruned(op, needed))
            needed.update(live[-1].inputs)
    return live[::-1]
