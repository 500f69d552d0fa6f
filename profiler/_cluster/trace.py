"""Traces a user's step, and refuses one that isn't shaped as a training step."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._fit import refusing_lost_updates
from .._ir import Graph, Op, Value, draws_without_key
from .microbatches import Batch, UnsplittableError
from .roles import Roles, find_roles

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
        self.rest_tree: Any = None
        trace = cache(self._trace)
        _check_is_pure(trace(self.batch_size))
        self._whole = Batch(trace, self.batch_size, len(self.state))
        self.prime, self.has_batch_statistics = self._whole.prime, self._whole.has_statistics

    @cached_property
    def probe(self) -> Roles:
        """The step for a microbatch of `prime` examples. Only its shapes are used."""
        return find_roles(self._whole.microbatch(self.prime, parts=2), len(self.state))

    def grows(self, graph: Graph, value: Value) -> bool:
        """Whether a value of the probe grows with the microbatch."""
        return graph.sizes[value] > 0 == graph.sizes[value] % self.prime

    def for_parts(self, parts: int) -> Roles:
        return find_roles(self._whole.microbatch(self.batch_size // parts, parts), len(self.state))

    def _trace(self, size: int) -> _jax.Jaxpr:
        function = refusing_lost_updates(self._function, mend=_CONTRACT)

        def step(state: Any, batch: Any, number: Any) -> Any:
            results = function(self.state_tree.unflatten(state), *batch)
            if not isinstance(results, tuple) or len(results) < 2:
                raise UnsplittableError.because("it doesn't return a pair", _CONTRACT)
            leaves, tree = jax.tree.flatten(results[0])
            if tree != self.state_tree or _kinds(map(jax.typeof, leaves)) != _kinds(self.state):
                reason = "its first result isn't shaped as its state is"
                raise UnsplittableError.because(reason, _CONTRACT)
            rest, self.rest_tree = jax.tree.flatten(
                results[1] if len(results) == 2 else results[1:]
            )
            return leaves, rest

        batch = self.batch_tree.unflatten(x.update(shape=(size, *x.shape[1:])) for x in self.batch)
        try:
            traced = jax.jit(step).trace(self.state, batch, jax.ShapeDtypeStruct((), np.uint32))
        except TypeError as error:
            if size != self.batch_size:
                error.add_note(
                    f"To be split, this step has to take any batch size, such as {size}."
                )
            raise
        return traced.jaxpr


def _check_is_pure(jaxpr: _jax.Jaxpr) -> None:
    """Each stage works out for itself what needs no batch, so that must be deterministic."""
    equations = _jax.unpack_jaxpr(jaxpr)[0].eqns
    avals = (var.aval for equation in equations for var in (*equation.invars, *equation.outvars))
    if _jax.mesh_within(jaxpr) or not all(isinstance(a, jax.core.ShapedArray) for a in avals):
        raise UnsplittableError.because(
            "it names a mesh or holds mutable references",
            "Write it as a pure function for one device, or give it to fit.",
        )
    for equation in _jax.all_equations(equations):
        is_callback = equation.primitive.name == "io_callback" and equation.outvars
        if is_callback or draws_without_key(equation):
            raise UnsplittableError.because(
                f"the {Op(equation, (), ()).describe()} gives other values each time it runs",
                "Pass them in with the batch, or draw them with jax.random.",
            )


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _kinds(avals: Any) -> list[Any]:
    return [(aval.shape, aval.dtype) for aval in avals]
