"""A loop or a branch is tiled along an axis only where no row depends on another."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from steps import seeds
from tilings import check_rules

from shoehorn.profiler._ir import LOOPS

ROWS = 7


def arguments(seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) / 2 for shape in ((4, 4), (ROWS, 4))]


def lengths_of(function, seed=0):
    rules = check_rules(function, arguments(seed), LOOPS)
    return [rule.length for own in rules.values() for rule in own]


def random_body(rng, depth, has_gradient):
    """A function of a weight and one example, with loops and branches in each other."""
    if not depth:
        return rng.choice(
            [
                lambda w, x: jnp.tanh(x @ w),
                lambda w, x: jax.nn.softmax(x) - x[::-1] * w[0],
                lambda w, x: jnp.sin(jnp.outer(x, x).reshape(2, 8)).sum(0)[:4] + w[1, 1],
                lambda w, x: x.at[x.argmax()].add(w[x.argmin(), 0]) / 2,
            ]
        )
    first, second = (random_body(rng, depth - n, has_gradient) for n in (1, depth))
    reverse = rng.random() < 0.5

    def scanned(w, x):
        def step(x, scale):
            return first(w * scale, x), x.sum()

        x, sums = lax.scan(step, x, w[0, :3], reverse=reverse)
        return second(w, x + sums.mean() / 4)

    def branched(w, x):
        return lax.cond(w[0, 0] > 0, first, lambda w, x: first(w.T, second(w, x)), w, x)

    def looped(w, x):
        turns = 1 + x.argmax()
        step = lambda state: (state[0] + 1, first(w, state[1]))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < turns, step, (0, x))[1]

    return rng.choice([scanned, branched] + ([] if has_gradient else [looped, looped]))


@pytest.mark.parametrize("seed", seeds(8))
def test_a_random_nest_under_vmap(seed):
    has_gradient = seed % 2
    batched = jax.vmap(random_body(random.Random(seed), 2, has_gradient), (None, 0))
    step = jax.grad(lambda w, x: (batched(w, x) ** 2).sum(), (0, 1)) if has_gradient else batched
    assert lengths_of(step, seed).count(ROWS) >= 1 + has_gradient


def test_each_row_keeps_its_own_key_and_its_number_of_turns():
    def rejection(key):
        def draw(state):
            key, own = jax.random.split(state[0])
            return key, jax.random.uniform(own), state[2] + 1

        return lax.while_loop(lambda state: state[1] < 0.8, draw, (key, 0.0, 0))[1:]

    keys = jax.random.split(jax.random.key(0), ROWS)
    assert lengths_of(lambda w, x: jax.vmap(rejection)(keys)) == [ROWS]


def test_noise_for_the_whole_batch_and_a_counter_that_all_rows_share():
    def diffuse(w, x):
        def step(state, key):
            x, count, total = state
            x = jnp.tanh(x @ w) + jax.random.normal(key, x.shape) + jnp.arange(ROWS)[:, None]
            return (x, count + 1, total / 2 + x.sum() - 1), x.sum(0)

        return lax.scan(step, (x, 0, 5.0), jax.random.split(jax.random.key(0), 3))

    assert lengths_of(diffuse) == [ROWS]


def test_an_operand_that_is_both_the_rows_and_what_they_are_compared_with():
    def mean_shift(w, x):
        return lax.fori_loop(0, 3, lambda _, own: jax.nn.softmax(own @ x.T) @ x, x)

    assert lengths_of(mean_shift) == [ROWS]


def test_a_map_is_tiled_along_its_length():
    assert ROWS in lengths_of(lambda w, x: lax.map(lambda row: jnp.sort(row @ w), x))


MIXING = {
    "a mean that the rows read": lambda w, x: x - x.mean(0),
    "a maximum": lambda w, x: x / x.max(0),
    "a shift": lambda w, x: x + jnp.roll(x, 1, 0),
    "a reversal": lambda w, x: x * x[::-1],
    "a running sum": lambda w, x: jnp.cumsum(x, 0),
    "one row for all": lambda w, x: x + x[2],
    "all pairs": lambda w, x: x @ x.T @ x / 9,
    "a branch on a sum": lambda w, x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "a window": lambda w, x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_meet_stay_together(name):
    assert ROWS not in lengths_of(
        lambda w, x: lax.fori_loop(0, 2, lambda _, x: MIXING[name](w, x), x)
    )


@pytest.mark.parametrize("is_open", [lambda x: (x < 2).any(), lambda x: x.sum() < 99])
def test_a_loop_that_stops_for_all_rows_at_once_stays_whole(is_open):
    assert not lengths_of(lambda w, x: lax.while_loop(is_open, lambda x: x + 1, x))


@pytest.mark.parametrize(
    "gather", [lambda a, b: a * b, lambda a, b: a + b**2, lambda a, b: a + b.astype(jnp.bfloat16)]
)
def test_a_sum_over_the_rows_is_only_added_up(gather):
    def summary(w, x):
        def step(_, state):
            x, total = state
            return jnp.sin(x @ w), gather(total + x.sum(), x.sum())

        return lax.fori_loop(0, 2, step, (x, 1.0))

    assert ROWS not in lengths_of(summary)
