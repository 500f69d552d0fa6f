"""Finds out which of a step's operations run for each microbatch, and which once a step.

The update is what follows the gradients without being differentiated. All that it takes from the
microbatches becomes a total over them: the mean of floats, or the sum of integers.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from ..plan._graph import Graph, Op, Value


class Role(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()


@dataclass(frozen=True, eq=False)
class Roles:
    graph: Graph
    """Its arguments are the state, the batch and the microbatch's number. Its results are the new
    state and the rest, each made by the update or without the batch."""
    states: int
    """The number of leaves."""
    of: Mapping[Op, Role]
    """An operation that doesn't depend on the batch has none, and runs wherever it is needed."""
    totals: Mapping[Value, Op]
    """Each is made by a copy of one microbatch's share."""

    @property
    def state(self) -> tuple[Value, ...]:
        return self.graph.arguments[: self.states]

    @property
    def batch(self) -> tuple[Value, ...]:
        """With the microbatch's number last."""
        return self.graph.arguments[self.states :]

    @cached_property
    def makers(self) -> Mapping[Value, Op]:
        return {value: op for op in self.graph.ops for value in op.outputs}

    @cached_property
    def positions(self) -> Mapping[Op, int]:
        return {op: position for position, op in enumerate(self.graph.ops)}

    def held_as(self, value: Value) -> Any:
        """Between tasks, a total has at least 32 bits."""
        aval = self.graph.avals[value]
        if value in self.totals and aval.dtype.itemsize < 4 and is_inexact(aval):
            return jax.ShapeDtypeStruct(aval.shape, np.float32)
        return _jax.abstract_argument(aval)


def find_roles(graph: Graph, states: int) -> Roles:
    roles = _roles(graph, graph.arguments[states:])
    if Role.BACKWARD not in roles.values():
        raise unsplittable(
            "it takes no gradient of the batch outside a loop",
            "Give it a step that calls jax.grad or jax.value_and_grad, and updates its state.",
        )
    makers = {v: op for op, role in roles.items() if role is not Role.UPDATE for v in op.outputs}
    read = {v for op, role in roles.items() if role is Role.UPDATE for v in op.inputs}
    if not read.isdisjoint(graph.arguments[states:]):
        raise unsplittable("its update reads the batch", "Let it read only means over the batch.")
    shares = read.union(graph.results).intersection(makers)
    shown_only = shares.difference(read, graph.results[:states])
    for value in shares:
        aval, is_shown_only = graph.avals[value], value in shown_only
        if not is_inexact(aval) and not (is_shown_only and jnp.issubdtype(aval.dtype, np.integer)):
            raise unsplittable(
                f"the {makers[value].describe()} gives {aval.dtype}, which has no mean",
                "Make it a float, or work it out from the loss or the gradients.",
            )
    return _with_totals(graph, states, roles, shares)


def is_inexact(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, np.inexact)


def unsplittable(reason: str, mend: str) -> ValueError:
    return ValueError(f"This step can't be split: {reason}.\n{mend}")


def _roles(graph: Graph, batch: Iterable[Value]) -> dict[Op, Role]:
    scope_of = cache(_jax.name_stack)
    made_by = dict.fromkeys(batch, Role.FORWARD)
    losses: set[Value] = set()
    roles = {}
    for op in graph.ops:
        if not (fed := [value for value in op.inputs if value in made_by]):
            continue
        before, scopes = {made_by[value] for value in fed}, "/".join(map(scope_of, op.origins))
        if "jvp(" not in scopes and "transpose(" not in scopes:
            follows = before != {Role.FORWARD} or losses.issuperset(fed)
            role = Role.UPDATE if follows else Role.FORWARD
        elif Role.UPDATE in before:
            raise unsplittable(
                f"the {op.describe()} is differentiated, and depends on an earlier update",
                "Make a step of each gradient and its update.",
            )
        else:
            is_backward = "transpose(" in scopes or Role.BACKWARD in before
            role = Role.BACKWARD if is_backward else Role.FORWARD
            avals = ((value, graph.avals[value]) for value in op.outputs)
            losses.update(value for value, aval in avals if not aval.shape and is_inexact(aval))
        roles[op] = role
        made_by.update(dict.fromkeys(op.outputs, role))
    _add_up_shared_weights_once(graph, roles)
    return roles


def _add_up_shared_weights_once(graph: Graph, roles: dict[Op, Role]) -> None:
    """Otherwise the gradient of a tied embedding would cross all stages with each microbatch."""
    read_again = {v for op, role in roles.items() if role is not Role.UPDATE for v in op.inputs}
    for op in graph.ops:
        if op.name == "add_any" and op in roles and op.outputs[0] not in read_again:
            roles[op] = Role.UPDATE


def _with_totals(graph: Graph, states: int, roles: dict[Op, Role], shares: set[Value]) -> Roles:
    avals, ops, own_roles = list(graph.avals), list[Op](), dict[Op, Role]()
    total_of: dict[Value, Value] = {}
    totals: dict[Value, Op] = {}

    def copy(value: Value, role: Role, origin: Op) -> Value:
        avals.append(avals[value])
        ops.append(Op(None, (value,), (len(avals) - 1,), origin.origins))
        own_roles[ops[-1]] = role
        return len(avals) - 1

    for op in graph.ops:
        role = roles.get(op)
        if role is Role.UPDATE:
            operands = (total_of.get(x, x) if isinstance(x, Value) else x for x in op.operands)
            op = replace(op, operands=tuple(operands))
        ops.append(op)
        if role:
            own_roles[op] = role
            for value in filter(shares.__contains__, op.outputs):
                total_of[value] = copy(value, role, op)
                totals[total_of[value]] = ops[-1]
    results = tuple(
        copy(total_of[v], Role.UPDATE, totals[total_of[v]]) if v in shares else v
        for v in graph.results
    )
    graph = replace(graph, avals=tuple(avals), ops=tuple(ops), results=results, returned=results)
    return Roles(graph, states, own_roles, totals)
