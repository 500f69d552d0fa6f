"""Prints 2 for each call in which cuDNN's dropout has one mask for a value and its gradient."""

import sys

import jax
import jax.numpy as jnp
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

SHAPE = jax.ShapeDtypeStruct((256, 128, 8, 64), jnp.bfloat16)


def layers(v, q):
    for _ in range(6):
        v = dot_product_attention(q, q, v, scale=1.0, dropout_rate=0.5)
    return jnp.sum(v.astype(jnp.float32) ** 2)


def step(v, q):
    # The loss is quadratic in v.
    loss, gradient = jax.value_and_grad(layers)(v, q)
    return jnp.sum(gradient.astype(jnp.float32) * v) / loss


def at_the_least_budget(policy):
    from shoehorn.profiler import BudgetError, fit

    try:
        fit(step, 1, policy=policy).plan(SHAPE, SHAPE)
    except BudgetError as refusal:
        return fit(step, refusal.minimum_bytes, policy=policy)


if __name__ == "__main__":
    run = jax.jit(step) if sys.argv[1] == "jit" else at_the_least_budget(sys.argv[1])
    v = jax.random.normal(jax.random.key(0), SHAPE.shape, SHAPE.dtype)
    print(*(run(v, v) for _ in range(2)))
