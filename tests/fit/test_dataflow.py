"""Where the outputs of a jaxpr come from."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from shoehorn.profiler._fit.dataflow import forwarded_inputs, outputs_feeding_rest


@jax.checkpoint
def keeps_first(a, b):
    return a, a + b


def under_shard_map(a, b):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    return jax.shard_map(keeps_first, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(a, b)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.jit(keeps_first), [0, None]),
        (under_shard_map, [0, None]),
        (lambda a, b: (b.T.T, 1.0), [1, None]),
        (lambda a, b: lax.scan(lambda b, a: keeps_first(a, b)[::-1], b, a), [None, 0]),
        (lambda a, b: lax.scan(lambda c, _: (keeps_first(*c), ()), (a, b), length=2), [0, None]),
        (lambda a, b: lax.cond(a[0, 0] > 0, keeps_first, lambda *c: c, a, b), [0, None]),
        (
            lambda a, b: lax.while_loop(
                lambda c: c[1][0, 0] < 9, lambda c: keeps_first(*c), (a, b)
            ),
            [0, None],
        ),
    ],
)
def test_an_input_is_followed_through_calls_and_control_flow(function, expected):
    square = jnp.ones((2, 2))
    assert forwarded_inputs(jax.make_jaxpr(function)(square, square)) == expected


def test_an_output_feeds_only_what_is_computed_from_it():
    def function(x):
        sine, cosine = jnp.sin(x), jnp.cos(x)
        return sine, cosine, 2 * jnp.exp(cosine)

    assert outputs_feeding_rest(jax.make_jaxpr(function)(1.0), 2) == {1}
