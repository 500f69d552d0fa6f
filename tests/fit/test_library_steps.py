"""`fit` on steps as Flax, Equinox and Optax write them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from libraries import library
from steps import ROWS, WIDTH, assert_fits

DEPTH = 6
BATCH = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
LABELS = np.arange(ROWS, dtype=np.int32) % WIDTH
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, 0.9))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def given(state):
    """Each run gets its own copy to donate."""
    return lambda: jax.tree.map(jnp.array, (state, BATCH, LABELS))


def test_linen_with_dropout_batch_statistics_and_auxiliary_outputs():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(DEPTH):
                x = nn.BatchNorm(use_running_average=False)(nn.Dense(WIDTH, use_bias=False)(x))
                x = nn.Dropout(0.1, deterministic=False)(nn.gelu(x))
            return x

    def step(carried, x, labels):
        state, statistics, key = carried

        def loss(parameters):
            variables = {"params": parameters, **statistics}
            keys = {"dropout": jax.random.fold_in(key, state.step)}
            logits, updated = state.apply_fn(variables, x, rngs=keys, mutable=["batch_stats"])
            return cross_entropy(logits, labels), (updated, {"largest": logits.max()})

        (value, (updated, metrics)), gradients = jax.value_and_grad(loss, has_aux=True)(
            state.params
        )
        return (state.apply_gradients(grads=gradients), updated, key), value, metrics

    variables = jax.jit(Net().init)(jax.random.key(0), BATCH[:2])
    state = TrainState.create(apply_fn=Net().apply, params=variables.pop("params"), tx=OPTIMIZER)
    assert_fits(step, given((state, variables, jax.random.key(1))), "55%")


def test_nnx_in_its_functional_form():
    nnx = library("flax.nnx")
    rngs = nnx.Rngs(0)
    parts = [
        (nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs), nnx.silu)
        for _ in range(DEPTH)
    ]
    model = nnx.Sequential(*(p for block in parts for p in block), nnx.Dropout(0.1, rngs=rngs))
    definition, state = nnx.split((model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)))

    def step(state, x, labels):
        model, optimizer = nnx.merge(definition, state)
        loss, gradients = nnx.value_and_grad(lambda net: cross_entropy(net(x), labels))(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    assert_fits(step, given(state), "55%")


def test_equinox_under_vmap_with_accumulated_gradients():
    model = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, DEPTH, jax.nn.gelu, key=jax.random.key(0))
    parameters, static = eqx.partition(model, eqx.is_array)
    optimizer = optax.MultiSteps(OPTIMIZER, 2)

    def step(state, x, labels):
        model, moments = eqx.combine(state[0], static), state[1]
        loss, gradients = eqx.filter_value_and_grad(
            lambda net: cross_entropy(jax.vmap(net)(x), labels)
        )(model)
        updates, moments = optimizer.update(gradients, moments)
        return (eqx.apply_updates(state[0], updates), moments), loss

    assert_fits(step, given((parameters, optimizer.init(parameters))), "60%")


@pytest.mark.parametrize("policy", ["recompute", "offload"])
def test_custom_derivatives_branches_loops_and_checkpoints(policy):
    @jax.custom_vjp
    def clipped(x):
        return jnp.sin(x)

    clipped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.clip(g * jnp.cos(x), -1e-6, 1e-6),))

    def loss(weights, x, labels):
        for weight in weights:
            scale = jax.lax.while_loop(
                lambda s: s > 1, lambda s: s / 2, jax.lax.stop_gradient(jnp.abs(weight).sum())
            )
            x = clipped(x @ weight * scale)
            x = jax.lax.cond(weight[0, 0] > 0, jnp.tanh, jnp.sin, x)
            x = jax.checkpoint(lambda x, weight: jax.nn.softplus(x @ weight))(x, weight)
        return cross_entropy(x, labels)

    def step(weights, x, labels):
        value, gradients = jax.value_and_grad(loss)(weights, x, labels)
        return [w - g for w, g in zip(weights, gradients, strict=True)], value

    weights = list(BATCH[: DEPTH * WIDTH].reshape(DEPTH, WIDTH, WIDTH) / 4)
    assert_fits(step, given(weights), "65%", policy=policy)
