"""Traces a user's step for microbatches, and refuses one whose batch can't be taken apart."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .. import _jax
from ..plan._flatten import flatten
from ..plan._graph import Graph, Value
from ..runtime._arguments import traceable
from ._draws import batch_axes, with_own_draws
from ._roles import Role, Roles, find_roles, is_inexact, unsplittable

_PRIMES = 1009, 1013, 1019, 1021, 1031, 1033
_CONTRACT = "Give a function of a state and a batch that returns the new state and its loss."


class TrainingStep:
    def __init__(self, function: Callable[..., Any], state: Any, batch: Sequence[Any]) -> None:
        self._function = function
        self.state_tree: Any = jax.tree.structure(state)
        self.batch_tree: Any = jax.tree.structure(tuple(batch))
        self.state, self.batch = (list(map(_shape, jax.tree.leaves(x))) for x in (state, batch))
        lengths = {leaf.shape[:1] for leaf in self.batch}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = ", ".join(str(leaf.shape) for leaf in self.batch) or "no arrays"
            raise ValueError(
                f"The batch has {shapes}, and all of its arrays need the examples on their first "
                "axis.\nPut anything else, such as a key, in the state."
            )
        self.batch_size: int = self.batch[0].shape[0]
        sides = {n for x in self.state for n in x.shape} | {
            n for x in self.batch for n in x.shape[1:]
        }
        self.prime = next(p for p in _PRIMES if all(side % p for side in sides if side))
        """At this size of microbatch, a value's shape shows whether it grows with the examples."""
        self.rest_tree: Any = None
        self._draw_axes: list[int | None] = []

    @cached_property
    def probe(self) -> Roles:
        """For microbatches of `prime` examples."""
        graph = self._graph(self.prime)
        self._draw_axes = batch_axes(graph, self.prime)
        roles = self._roles(graph, parts=2)
        for total, copy in roles.totals.items():
            if self.grows(roles.graph, total):
                maker = roles.makers[copy.inputs[0]]
                raise unsplittable(
                    f"the {maker.describe()} gives a value for each example to the update or the "
                    "caller",
                    "Return and update from means over the batch only.",
                )
        if not self._takes_mean(roles):
            raise unsplittable(
                "its loss is no mean over the batch", "Divide it by the number of examples."
            )
        return roles

    @cached_property
    def has_batch_statistics(self) -> bool:
        """Whether the forward pass of one example depends on the others."""
        graph, roles = self.probe.graph, self.probe.of
        over_batch: set[Value] = set()
        for op in graph.ops:
            if roles.get(op) is Role.FORWARD:
                reads_statistic = not over_batch.isdisjoint(op.inputs)
                if any(self.grows(graph, value) for value in op.outputs):
                    # Counting the tokens of a batch gives a scalar, and leaves the examples apart.
                    if reads_statistic:
                        return True
                elif reads_statistic or any(self.grows(graph, value) for value in op.inputs):
                    over_batch.update(v for v in op.outputs if graph.avals[v].size > 1)
        return False

    def grows(self, graph: Graph, value: Value) -> bool:
        """In the probe."""
        return graph.sizes[value] > 0 == graph.sizes[value] % self.prime

    def for_parts(self, parts: int) -> Roles:
        return self._roles(self._graph(self.batch_size // parts), parts)

    def _roles(self, graph: Graph, parts: int) -> Roles:
        if parts > 1 and any(axis is not None for axis in self._draw_axes):
            graph = with_own_draws(graph, self._draw_axes, parts)
        return find_roles(graph, len(self.state))

    def _graph(self, size: int) -> Graph:
        def step(state: Any, batch: Any, number: Any) -> Any:
            results = self._function(self.state_tree.unflatten(state), *batch)
            if not isinstance(results, tuple) or len(results) < 2:
                raise unsplittable("it doesn't return a pair", _CONTRACT)
            leaves, tree = jax.tree.flatten(results[0])
            if tree != self.state_tree or _kinds(map(jax.typeof, leaves)) != _kinds(self.state):
                raise unsplittable("its first result isn't shaped as its state is", _CONTRACT)
            rest, self.rest_tree = jax.tree.flatten(
                results[1] if len(results) == 2 else results[1:]
            )
            return leaves, rest

        batch = self.batch_tree.unflatten(x.update(shape=(size, *x.shape[1:])) for x in self.batch)
        try:
            traced = jax.jit(step).trace(self.state, batch, jax.ShapeDtypeStruct((), np.uint32))
        except TypeError as error:
            error.add_note(f"To be split, a step has to take a batch of any size, such as {size}.")
            raise
        jaxpr = _jax.traced_jaxpr(traced)
        graph = flatten(jaxpr)
        if not graph.holds_only_arrays or _jax.mesh_within(jaxpr):
            raise unsplittable(
                "it names a mesh or holds mutable references",
                "Write it as a pure function for one device, or give it to fit.",
            )
        if any(size and not size % self.prime**2 for size in graph.sizes):
            raise unsplittable(
                "it compares the examples of a batch with each other",
                "Shard its arguments, and give it to fit.",
            )
        return graph

    def _takes_mean(self, roles: Roles) -> bool:
        """Something is divided by the number of examples, or by a count in the batch."""

        def is_count(operand: Any, *, divides: bool) -> bool:
            if not isinstance(operand, core.Literal):
                return divides and not self.grows(roles.graph, operand) and is_fed(operand)
            if not is_inexact(operand.aval) or not (size := abs(complex(operand.val))):
                return False
            share = (size if divides else 1 / size) / self.prime
            return 0.5 < share < math.inf and math.isclose(share, round(share), rel_tol=1e-6)

        def is_fed(value: Value) -> bool:
            maker = roles.makers.get(value)
            return maker in roles.of or bool(maker and not maker.inputs)

        return any(
            is_count(operand, divides=op.name == "div")
            for op in roles.graph.ops
            if op.name in ("div", "mul")
            for operand in op.operands[op.name == "div" :]
        )


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(traceable(leaf))
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _kinds(avals: Any) -> list[Any]:
    return [(aval.shape, aval.dtype) for aval in avals]
