"""Steps for the tests of the planner and of `fit`."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
from settling import settle

from shoehorn.profiler import fit, install, profile

WIDTH = 32
# A GPU's pages have 2 MiB, so its tensors have to be larger for a budget to mean anything.
ROWS = 2048 if jax.default_backend() == "cpu" else 131_072
# What a GPU's step needs beside its values: cuBLAS's workspace, and slack for the pool's pages.
OVERHEAD = 0 if jax.default_backend() == "cpu" else 48 << 20


def seeds(count):
    """`SEEDS=0:10000` runs a property test for those instead."""
    return range(*map(int, os.environ.get("SEEDS", f"0:{count}").split(":")))


def layers(count):
    """A budget of so many of the perceptron's activations, of which it has twelve."""
    return int(count * ROWS * WIDTH * 4)


def mlp_arguments(depth=12, rows=ROWS):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((depth, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
    batch = rng.standard_normal((rows, WIDTH), np.float32)
    return [jnp.array(weight) for weight in weights], jnp.array(batch)


def mlp_loss(weights, x, activation=jnp.tanh):
    for weight in weights:
        x = activation(x @ weight)
    return jnp.mean(x**2)


def mlp_step(weights, x, activation=jnp.tanh):
    loss, gradients = jax.value_and_grad(mlp_loss)(weights, x, activation)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), loss


def _halves_swapped(a):
    left, right = jnp.split(a, 2, axis=1)
    return jnp.concatenate([right, left], 1)


def _convolved(a, w):
    kernel, layout = jnp.stack([w, w.T, w]) / 2, ("NWC", "WIO", "NWC")
    images = a.reshape(-1, 16, WIDTH)
    return jax.lax.conv_general_dilated(images, kernel, (1,), "SAME", None, None, layout)


def _scanned(a, w):
    return jax.lax.scan(lambda carry, _: (jnp.tanh(carry @ w), None), a, length=2)[0]


# Each makes a value of the batch's shape from two earlier ones, a weight and a key.
_OPERATIONS = [
    lambda a, b, w, key: jnp.tanh(a @ w),
    lambda a, b, w, key: jnp.tanh(a @ w) + b,
    lambda a, b, w, key: jax.nn.gelu(a @ w) * jax.nn.sigmoid(b),
    lambda a, b, w, key: jax.nn.relu(a) @ w,
    lambda a, b, w, key: jax.nn.softmax(a @ w) + b,
    lambda a, b, w, key: (a - a.mean(0)) / jnp.sqrt(a.var(0) + 1),
    lambda a, b, w, key: jnp.where(jax.random.bernoulli(key, 0.8, a.shape), a, 0) @ w,
    lambda a, b, w, key: jnp.sin(jnp.cumsum(a, 1) / 8) + b,
    lambda a, b, w, key: _halves_swapped(a) @ w,
    lambda a, b, w, key: jnp.tanh(a @ (b.T @ a / len(a))),
    lambda a, b, w, key: jnp.tanh(_convolved(a, w)).reshape(a.shape),
    lambda a, b, w, key: _scanned(a, w),
    lambda a, b, w, key: jax.checkpoint(lambda a: jnp.sin(a @ w))(a),
    lambda a, b, w, key: jax.lax.cond(w[0, 0] > 0, jnp.sin, jnp.tanh, a) @ w,
    lambda a, b, w, key: jax.jit(lambda a, b: jnp.cos(a @ w) - b)(a, b),
]


def random_step(seed, sizes=(10, 18), rows=ROWS):
    """A training step over a random graph with skips and shared weights, and its arguments."""
    rng = random.Random(seed)
    size, weight_count = rng.randint(*sizes), min(6, sizes[0])
    recipe = [
        (rng.choice(_OPERATIONS), rng.randint(0, index), rng.randrange(weight_count))
        for index in range(size)
    ]
    shown = rng.randint(1, size)

    def loss_of(weights, x, key):
        values = [x]
        for index, (operation, skip, weight) in enumerate(recipe):
            own_key = jax.random.fold_in(key, index)
            values.append(operation(values[-1], values[skip], weights[weight], own_key))
        return jnp.mean(values[-1] ** 2), values[shown]

    def step(state, x):
        weights, momenta, key, count = state
        key, subkey = jax.random.split(key)
        (loss, seen), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, x, subkey)
        momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, gradients)
        weights = jax.tree.map(lambda w, m: w - 0.1 / (count + 1) * m, weights, momenta)
        return (weights, momenta, key, count + 1), loss, seen if seed % 2 else seen.mean(0)

    def arguments():
        weights, x = mlp_arguments(weight_count, rows)
        momenta = [jnp.zeros_like(weight) for weight in weights]
        return (weights, momenta, jax.random.key(seed), jnp.int32(0)), x

    return step, arguments


def on_host(tree):
    def copy(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(copy, tree)


def need_of(function, *arguments):
    memory = function.lower(*arguments).compile().memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def peak_of(function, *arguments, **options):
    """What a call holds in the pool, with its arguments."""
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    settle()
    others = install().stats().live_bytes - sum(x.nbytes for x in jax.block_until_ready(arrays))
    with profile() as recording:
        jax.block_until_ready(function(*arguments, **options))
    return recording.peak_bytes - others


def assert_same(actual, expected, tolerance=2e-4):
    """Up to rounding, relative to each array's largest element."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, on_host((actual, expected))), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if jnp.issubdtype(ours.dtype, jnp.floating):
            ours, theirs = ours.astype(float), theirs.astype(float)
            scale = max(1e-2, np.abs(theirs).max(initial=0))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_fits(step, arguments, budget, tolerance=2e-4, **options):
    """Two steps give what `jax.jit` gives, in a pool whose limit is the budget."""

    def two_steps(function):
        state, *batch = arguments()
        for _ in range(2):
            state, *shown = function(state, *batch)
            shown = on_host(shown)
        return on_host(state), shown

    expected = two_steps(jax.jit(step, donate_argnums=0))
    fitted = fit(step, budget, donate_argnums=0, **options)
    plan = fitted.plan(*jax.eval_shape(arguments))
    pool = install()
    settle()
    pool.trim()
    others = pool.stats()
    install(limit=plan.budget_bytes + others.reserved_bytes)
    try:
        with profile() as recording:
            assert_same(two_steps(fitted), expected, tolerance)
    finally:
        install(limit=2**62)
    assert recording.peak_bytes - others.live_bytes <= plan.budget_bytes < plan.jit_bytes
    return plan
