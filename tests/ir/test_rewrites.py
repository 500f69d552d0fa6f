"""The leaner forms of gradients give the values of XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from shoehorn.profiler._ir.from_jaxpr import flatten
from shoehorn.profiler._ir.graph import evaluate


def assert_rewritten(function, primitive, *arguments):
    jaxpr = jax.jit(function).trace(*arguments).jaxpr
    graph = flatten(jaxpr)
    assert primitive in str(jaxpr)
    assert primitive not in {op.name for op in graph.ops}

    def rewritten(*arguments):
        env = graph.constants | dict(zip(graph.arguments, arguments, strict=True))
        return evaluate(graph.ops, env)[graph.results[0]]

    np.testing.assert_array_equal(jax.jit(rewritten)(*arguments), jax.jit(function)(*arguments))


@pytest.mark.parametrize("seed", range(8))
def test_max_pooling_with_ties(seed):
    rng = np.random.default_rng(seed)
    window, strides = ((1, *map(int, rng.integers(1, 4, 2)), 1) for _ in range(2))
    x = rng.integers(0, 3, (4, *rng.integers(20, 40, 2), 16)).astype(np.float32)

    def loss(x):
        pooled = lax.reduce_window(
            x, -np.inf, lax.max, window, strides, ("SAME", "VALID")[seed % 2]
        )
        return jnp.sum(pooled * (1 + jnp.arange(pooled.size).reshape(pooled.shape) % 7))

    assert_rewritten(jax.grad(loss), "select_and_scatter_add", x)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_picking_labels_that_may_be_negative_or_out_of_range(axis):
    rng = np.random.default_rng(axis)
    logits = rng.standard_normal((32, 40, 48), np.float32)
    labels = rng.integers(-60, 60, logits.sum(axis, keepdims=True).shape, np.int32)

    def loss(logits, labels):
        return jnp.sum(jnp.take_along_axis(logits, labels, axis, fill_value=0) ** 2)

    assert_rewritten(jax.grad(loss), "scatter-add", logits, labels)
