"""The training state, and one step of an optimiser on it."""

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
    """The optimiser's state. The fields' names start those of a checkpoint's arrays."""


def abstract_state(
    optimiser: optax.GradientTransformation, parameters: Tree, statistics: Tree
) -> State:
    parameters, statistics = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (parameters, statistics)
    )
    return State(parameters, statistics, jax.eval_shape(optimiser.init, parameters))


def initial_state(
    optimiser: optax.GradientTransformation, parameters: Tree, statistics: Tree
) -> State:
    """The state before the first step, in NumPy, since it may not fit on the device."""
    # Optax fills each array with one constant, so initialising it on scalars gives the constants.
    starts = optimiser.init(jax.tree.map(lambda _: np.float32(0), parameters))
    filled = jax.tree.map(
        lambda start, like: np.full(like.shape, np.asarray(start), like.dtype),
        starts,
        jax.eval_shape(optimiser.init, parameters),
    )
    return State(parameters, statistics, filled)


def gradient_step(
    optimiser: optax.GradientTransformation,
    state: State,
    loss_of: Callable[[Tree], tuple[jax.Array, Tree]],
) -> tuple[State, jax.Array]:
    """Takes one step. `loss_of` maps the parameters to the loss and the new statistics."""
    (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.parameters)
    updates, optimiser_state = optimiser.update(gradients, state.solver, state.parameters)
    parameters = optax.apply_updates(state.parameters, updates)
    return State(parameters, statistics, optimiser_state), loss
