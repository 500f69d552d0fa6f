"""What training changes, and how a solver changes it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

from .._layers import Tree


class State(NamedTuple):
    parameters: Tree
    statistics: Tree
    solver: Tree


def abstract_state(
    solver: optax.GradientTransformation, parameters: Tree, statistics: Tree
) -> State:
    parameters, statistics = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (parameters, statistics)
    )
    return State(parameters, statistics, jax.eval_shape(solver.init, parameters))


def initial_state(
    solver: optax.GradientTransformation, parameters: Tree, statistics: Tree
) -> State:
    """In NumPy, since it may be larger than the device."""
    # Each solver starts with one number throughout an array, which a scalar shows.
    starts = solver.init(jax.tree.map(lambda _: np.float32(0), parameters))
    filled = jax.tree.map(
        lambda start, like: np.full(like.shape, np.asarray(start), like.dtype),
        starts,
        jax.eval_shape(solver.init, parameters),
    )
    return State(parameters, statistics, filled)


def gradient_step(
    solver: optax.GradientTransformation,
    state: State,
    loss_of: Callable[[Tree], tuple[jax.Array, Tree]],
) -> tuple[State, jax.Array]:
    """One step. From the parameters, `loss_of` gives the loss and the new statistics."""
    (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.parameters)
    updates, solver_state = solver.update(gradients, state.solver, state.parameters)
    return State(optax.apply_updates(state.parameters, updates), statistics, solver_state), loss
