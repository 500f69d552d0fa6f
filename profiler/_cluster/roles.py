"""Finds out which of a microbatch's operations run in which pass, and which once a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from .. import _jax
from .._ir import Graph, Op, Value, needed_ops
from .microbatches import Microbatch, UnsplittableError


class Role(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()


@dataclass(frozen=True, eq=False)
class Counting:
    """A pass over the microbatches, before the pipeline starts."""

    ops: Sequence[Op]
    counts: Sequence[Value]


@dataclass(frozen=True, eq=False)
class Roles:
    graph: Graph
    """Its arguments are the state, the batch, the microbatch's number and the counts. Its results
    are the new state and the rest, each made by the update or without a microbatch."""
    states: int
    """The number of the state's leaves."""
    batch: tuple[Value, ...]
    """The batch's leaves, and then the microbatch's number."""
    of: Mapping[Op, Role]
    """An operation that needs no microbatch has none, and runs wherever it is needed."""
    totals: Mapping[Value, Op]
    """The sums over all microbatches, each with the copy that gives one microbatch's share."""
    countings: Sequence[Counting]
    """A later one reads the counts of earlier ones, as a variance reads a mean."""
    reductions: Mapping[Value, str]
    """For each total and each count, the primitive that joins its shares."""

    @property
    def state(self) -> tuple[Value, ...]:
        return self.graph.arguments[: self.states]

    @cached_property
    def makers(self) -> Mapping[Value, Op]:
        return {value: op for op in self.graph.ops for value in op.outputs}

    @cached_property
    def positions(self) -> Mapping[Op, int]:
        return {op: position for position, op in enumerate(self.graph.ops)}

    def held_as(self, value: Value) -> Any:
        return _jax.abstract_argument(self.graph.avals[value])


def find_roles(microbatch: Microbatch, states: int) -> Roles:
    graph, counts = microbatch.graph, microbatch.counts
    batch = graph.arguments[states:]
    ops = needed_ops(
        [op for op in graph.ops if counts.keys().isdisjoint(op.outputs)], graph.results
    )

    roles: dict[Op, Role] = {}
    totals: dict[Value, Op] = {}
    made_by = dict.fromkeys(batch, Role.FORWARD)
    for op in ops:
        before = {made_by[value] for value in op.inputs if value in made_by}
        is_total = not microbatch.totals.keys().isdisjoint(op.outputs)
        if Role.UPDATE in before:
            roles[op] = Role.UPDATE
        elif before or is_total:
            is_backward = Role.BACKWARD in before or any(map(_jax.is_gradient, op.origins))
            roles[op] = Role.BACKWARD if is_backward else Role.FORWARD
        else:
            continue
        made_by |= dict.fromkeys(op.outputs, Role.UPDATE if is_total else roles[op])
        if is_total:
            totals[op.outputs[0]] = op
    if Role.BACKWARD not in roles.values():
        raise UnsplittableError.because(
            "its gradient doesn't depend on the batch", "Work its loss out from the batch."
        )
    main = replace(graph, ops=tuple(ops), arguments=(*graph.arguments, *counts))
    reductions = {**microbatch.totals, **counts}
    return Roles(main, states, batch, roles, totals, _countings(graph, counts), reductions)


def _countings(graph: Graph, counts: Mapping[Value, str]) -> list[Counting]:
    passes_before: dict[Value, int] = {}
    for op in graph.ops if counts else ():
        passes = max((passes_before.get(value, 0) for value in op.inputs), default=0)
        passes_before |= {value: passes + (value in counts) for value in op.outputs}
    countings = []
    for passes in sorted({passes_before[count] for count in counts}):
        own = [count for count in counts if passes_before[count] == passes]
        earlier = counts.keys() - own
        ops = [op for op in graph.ops if earlier.isdisjoint(op.outputs)]
        countings.append(Counting(needed_ops(ops, own, effects=False), own))
    return countings
