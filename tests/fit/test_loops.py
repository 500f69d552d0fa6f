"""`fit` on scans, whose stacked residuals are the memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from steps import ROWS, WIDTH, assert_fits, layers, mlp_arguments, mlp_loss

from shoehorn.profiler import fit


def descent(loss):
    def step(parameters, *batch):
        value, gradients = jax.value_and_grad(loss)(parameters, *batch)
        return jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients), value

    return step


def stacked_arguments(depth=12):
    weights, x = mlp_arguments(depth)
    return jnp.stack(weights), x


def layer(x, weight):
    return x + jax.nn.gelu(x @ weight) / 4, None


def cell_arguments():
    (weight,), x = mlp_arguments(1)
    return weight, x[: ROWS // 16]


def simulation(length, observe=lambda turn: None):
    def loss(weight, x):
        def advance(x, turn):
            observe(turn)
            return x + jnp.sin(x @ weight) / length, None

        return jnp.mean(lax.scan(advance, x, jnp.arange(length))[0] ** 2)

    return descent(loss)


@pytest.mark.parametrize("policy", ["recompute", "offload"])
def test_a_scan_over_layers_stays_a_scan(policy, whole_operations):
    step = descent(lambda stacked, x: jnp.mean(lax.scan(layer, x, stacked)[0] ** 2))
    plan = assert_fits(step, stacked_arguments, "35%", policy=policy)
    assert bool(plan.offloaded_bytes) == (policy == "offload")
    lowered = fit(step, "35%", policy=policy).lower(*stacked_arguments())
    assert lowered.as_text().count("dot_general") <= 5


def test_scans_in_a_scan():
    def loss(stacked, x):
        groups = stacked.reshape(3, 4, WIDTH, WIDTH)
        return jnp.mean(lax.scan(lambda x, group: lax.scan(layer, x, group), x, groups)[0] ** 2)

    assert_fits(descent(loss), stacked_arguments, "35%")
    assert fit(descent(loss), "35%").lower(*stacked_arguments()).as_text().count("dot_general") <= 8


def test_a_recurrent_net_in_both_directions_whose_length_is_prime():
    def loss(weight, series):
        def cell(hidden, x):
            hidden = jnp.tanh(x + jax.nn.gelu(hidden @ weight) / 2)
            return hidden, hidden.mean(-1)

        start = jnp.zeros_like(series[0])
        forth, back = (lax.scan(cell, start, series, reverse=r)[1] for r in (False, True))
        return jnp.mean((forth - 2 * back) ** 2 * jnp.arange(len(series))[:, None]) / 100

    series = np.random.default_rng(0).standard_normal((211, ROWS // 64, WIDTH), np.float32)
    assert_fits(descent(loss), lambda: (mlp_arguments(1)[0][0], jnp.array(series)), "35%")


@pytest.mark.parametrize("policy", ["recompute", "auto"])
def test_a_simulation_of_prime_length_with_less_than_a_carry_a_step(policy):
    turns = []

    def observe(turn):
        jax.debug.callback(lambda turn: turns.append(int(turn)), turn, ordered=True)

    assert_fits(simulation(211, observe), cell_arguments, layers(211 / 16 / 3), policy=policy)
    jax.effects_barrier()
    assert turns == 4 * list(range(211))


def test_the_program_does_not_grow_with_the_length():
    def lines(length):
        step = fit(simulation(length), "10%", policy="recompute")
        arguments = jax.tree.map(lambda a: a[: ROWS // 64], cell_arguments())
        return step.lower(*arguments).as_text().count("\n")

    assert lines(4000) < 2 * lines(1000)


def accumulation(depth):
    def step(weights, microbatches):
        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(mlp_loss)(weights, x)), None

        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, weights), microbatches)
        return (jax.tree.map(jnp.subtract, weights, total),)

    def arguments():
        weights, x = mlp_arguments(depth)
        return weights, jnp.stack([x, -x])

    return step, arguments


@pytest.mark.parametrize("policy", ["auto", "offload"])
def test_gradients_accumulated_by_a_scan(policy):
    assert_fits(*accumulation(14), "60%", policy=policy)
