"""Steps that have one value, or a few, far larger than the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

# Of the large axis. A GPU's least tile and its pages are far larger.
SCALE = 1 if jax.default_backend() == "cpu" else 32
MOMENTUM = optax.sgd(0.1, momentum=0.9)
CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, eps=1e-3))


def normal(*shape):
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    return values / np.float32(np.prod(shape[:-1]) ** 0.5)


def integers(most, *shape):
    return np.random.default_rng(0).integers(0, most, shape, np.int32)


def trained(loss, parameters, *batch, optimizer=MOMENTUM):
    """A step, and what makes its arguments as NumPy arrays."""

    def step(state, *batch):
        value, gradients = jax.value_and_grad(loss)(state[0], *batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    state = jax.tree.map(np.array, (parameters, optimizer.init(parameters)))
    return step, lambda: (state, *batch)


def language_model(scale=SCALE):
    def loss(parameters, tokens):
        words, mixing = parameters
        x = jnp.tanh(words[tokens[:, :-1]] @ mixing)
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ words.T, tokens[:, 1:])
        counts = tokens[:, 1:] > 9
        return jnp.sum(losses * counts) / jnp.sum(counts)

    parameters = 30 * normal(2048, 16), normal(16, 16)
    return trained(loss, parameters, integers(2048, 4, 512 * scale + 1), optimizer=CLIPPED_ADAM)


def convolutions(scale=SCALE, rows=1000):
    """One tall image."""

    def loss(kernels, x):
        for kernel, stride in zip(kernels, (1, 2), strict=True):
            layout = ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)
            x = jnp.tanh(x)
        x = lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        return jnp.mean((x / 9) ** 2)

    image = 100 * normal(1, rows * scale, 64, 1)
    return trained(loss, [normal(3, 3, 1, 32), normal(3, 3, 32, 16)], image)


def attention(scale=SCALE):
    """One long sequence, with dropout on the weights."""

    def loss(projections, x):
        query, key, value = (x @ projection for projection in projections)
        scores = jnp.where(jnp.tri(len(x), dtype=bool), query @ key.T, -1e9)
        kept = jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)
        return jnp.mean((jnp.where(kept, jax.nn.softmax(scores), 0) @ value) ** 2)

    x = 30 * normal(int(1500 * scale**0.5), 8)
    return trained(loss, [normal(8, 8), normal(8, 8) / 2, -normal(8, 8)], x)


def dense(scale=SCALE, optimizer=MOMENTUM):
    """One wide layer."""

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return jnp.mean(x**2)

    weights = normal(8, 4000 * scale), normal(4000 * scale, 512), normal(512, 8)
    return trained(loss, weights, normal(4, 8), optimizer=optimizer)


def wide_kernel(scale=SCALE):
    """Its first axes are too short to split."""

    def loss(kernel, x):
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)
        return jnp.mean(jnp.tanh(10 * y) ** 2)

    width = int(450 * scale**0.5)
    return trained(loss, normal(3, 3, width, width), normal(1, 4, 4, width))


def embedding(scale=SCALE):
    def loss(table, tokens):
        return jnp.mean(jnp.sin(100 * table[tokens]))

    rows = 30_000 * scale
    return trained(loss, normal(rows, 64), integers(rows, 100), optimizer=CLIPPED_ADAM)


def stacked_layers(scale=SCALE):
    def loss(weights, x):
        return jnp.mean(lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, weights)[0] ** 2)

    width = int(360 * scale**0.5)
    return trained(loss, normal(12, width, width), normal(4, width))
