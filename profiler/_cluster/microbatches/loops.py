"""One view of `scan`, `while_loop` and `cond`: bodies that share operands, and may carry some."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._ir import (
    BodyFunction,
    Graph,
    Op,
    Ports,
    Value,
    bind_bodies,
    flatten,
    is_predicate,
    jaxprs_of,
)


@dataclass(frozen=True, eq=False)
class Body:
    graph: Graph
    operands: Sequence[int]
    """For each of its arguments, the number of the loop's operand."""
    is_predicate: bool = False
    """Any other body's results are the loop's outputs."""


@dataclass(frozen=True, eq=False)
class Loop:
    op: Op
    bodies: Sequence[Body]
    """A predicate comes first."""
    carried: range
    """The operands that the first outputs take over from."""
    sliced: range

    @classmethod
    def of(cls, op: Op) -> "Loop":
        ports, bodies = Ports.of(op), []
        for number, jaxpr in enumerate(jaxprs_of(op)):
            graph = flatten(jaxpr, callers=op.origins)
            bodies.append(Body(graph, ports.arguments[number], is_predicate(op, number)))
        return cls(op, bodies[::-1] if op.name == "while" else bodies, ports.carried, ports.sliced)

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
        in_order = functions[::-1] if self.op.name == "while" else functions
        return bind_bodies(self.op, in_order, shared, carry, xs)
