"""Losses that use their batch in all the ways that `split` has to keep or to refuse.

Each is a function of the weights, a key and a `Batch`, and returns its loss and anything else.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

ROWS, LENGTH, WIDTH = 8, 5, 4
CLASS_WEIGHTS = np.float32([0.2, 1, 3, 7])


class Batch(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    mask: np.ndarray


def arguments(rows=ROWS):
    """The state and a batch whose examples differ much in size and in length."""
    rng = np.random.default_rng(0)
    x = (
        rng.standard_normal((rows, LENGTH, WIDTH), "f")
        * np.linspace(0.2, 3, rows, dtype="f")[:, None, None]
    )
    mask = np.arange(LENGTH) < np.linspace(LENGTH, 0.5, rows)[:, None]
    labels = np.sort(rng.integers(0, WIDTH, rows * LENGTH, np.int32)).reshape(rows, LENGTH)
    weights = rng.standard_normal((3, WIDTH, WIDTH), np.float32) / 2
    return (list(weights), jax.random.key(0)), Batch(x, labels, mask)


def step_of(loss_of):
    def step(state, batch):
        weights, (key, used) = state[0], jax.random.split(state[1])
        shown, gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, used, batch)
        return ([w - 0.1 * g for w, g in zip(weights, gradients, strict=True)], key), shown

    return step


def network(weights, x, between=jnp.tanh):
    for weight in weights:
        x = between(x @ weight)
    return x


def token_losses(weights, batch):
    return optax.softmax_cross_entropy_with_integer_labels(network(weights, batch.x), batch.labels)


def masked_mean(weights, key, batch):
    total = (token_losses(weights, batch) * batch.mask).sum()
    return total / jnp.maximum(batch.mask.sum(), 1), (total, batch.mask.sum())


def two_counts_and_a_penalty(weights, key, batch):
    losses, class_weights = token_losses(weights, batch), jnp.asarray(CLASS_WEIGHTS)[batch.labels]
    penalty = sum(jnp.sum(w**2) for w in weights) / len(batch.x)
    return jnp.average(losses, weights=class_weights) + losses.mean(where=batch.mask) + penalty, ()


def weights_from_a_histogram(weights, key, batch):
    counts = jnp.bincount(batch.labels.ravel(), length=WIDTH)
    return jnp.sum(token_losses(weights, batch) / counts[batch.labels]), counts


def standardised_targets(weights, key, batch):
    targets = (batch.x - batch.x.mean()) / batch.x.std() / jnp.abs(batch.x).max()
    return jnp.sum((network(weights, batch.x) - targets) ** 2), ()


def metrics(weights, key, batch):
    y = network(weights, batch.x)
    right = y.argmax(-1) == batch.labels
    extremes = (
        y.max(),
        y.min(0),
        (y > -0.9).all(),
        (y > 0.9).any((0, 1)),
        lax.stop_gradient(1 + y / 9).prod(),
    )
    places = jnp.arange(len(y)) @ y[:, 0, 0], np.linspace(0, 1, len(y), dtype="f") @ y[:, 1, 1]
    return jnp.mean(y**2), (right.sum(), right.mean(), jnp.sqrt(jnp.mean(y**2)), extremes, places)


def own_rows(weights, key, batch):
    logits = jax.nn.log_softmax(network(weights, batch.x))
    flat = logits.reshape(-1, WIDTH)[np.arange(batch.labels.size), batch.labels.ravel()]
    last = logits[jnp.arange(len(logits)), batch.mask.sum(1) - 1]
    return -flat.mean() - last.sum() - logits[jnp.arange(len(logits)), 0, 1].sum(), ()


def merged_axes(weights, key, batch):
    views = jnp.concatenate([batch.x, batch.x[:, ::-1]]).swapaxes(0, 1).reshape(-1, WIDTH)
    kept = jax.random.bernoulli(key, 0.7, views.shape)
    y = network(weights, views * kept).reshape(LENGTH, -1, WIDTH)
    first, second = jnp.split(y, 2, 1)
    return jnp.mean((first - second) ** 2) + y[:, len(batch.x) :].mean(), ()


def random_mask(weights, key, batch):
    hidden = jax.random.bernoulli(key, 0.4, batch.mask.shape) & batch.mask
    return jnp.sum(token_losses(weights, batch) * hidden) / hidden.sum(), ()


def other_generators(weights, key, batch):
    with jax.threefry_partitionable(False):
        noise = jax.random.normal(key, batch.x.shape)
        noise += jax.vmap(jax.random.normal)(jax.random.split(key, len(batch.x)))[:, None, None]
    noise += jax.random.uniform(jax.random.key(1, impl="rbg"), batch.x.shape)
    return jnp.mean(network(weights, batch.x + noise) ** 2), ()


def dropout(key, x):
    return x * jax.random.bernoulli(key, 0.7, x.shape)


def draws_in_a_scan(weights, key, batch):
    @jax.checkpoint
    def layer(carry, weight):
        x, key = carry
        key, used = jax.random.split(key)
        return (dropout(used, jnp.tanh(x @ weight)), key), x.sum()

    (y, key), sums = lax.scan(layer, (batch.x, key), jnp.stack(weights))
    return jnp.mean(dropout(key, y) ** 2), (sums, jax.random.key_data(key))


def draws_in_branches(weights, key, batch):
    def noisy(x):
        return dropout(key, jnp.tanh(x @ weights[1]))

    y = jnp.tanh(batch.x @ weights[0])
    y = lax.cond(batch.mask.sum() > 3, noisy, jnp.sin, y) + lax.cond(key != key, noisy, jnp.sin, y)
    return jnp.mean((y @ weights[2]) ** 2), ()


def while_loops(weights, key, batch):
    def shaken(carry):
        turn, x = carry
        return turn + 1, x + jax.random.normal(jax.random.fold_in(key, turn), x.shape)

    def halved(x):
        return lax.while_loop(lambda c: c[0].max() > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))

    turns, x = lax.while_loop(lambda carry: carry[0] < 3, shaken, (0, batch.x))
    x, halvings = jax.vmap(halved)(x)
    return jnp.mean(network(weights, x) ** 2), (turns, halvings.sum())


def recurrent(weights, key, batch, *, mean_at_each_step=False):
    def cell(carry, inputs):
        (h, total, count), (key, x, labels, mask) = carry, inputs
        h = jnp.tanh(dropout(key, x) @ weights[0] + h @ weights[1])
        losses = -jax.nn.log_softmax(h @ weights[2])[jnp.arange(len(h)), labels] * mask
        loss = losses.sum() / mask.sum() if mean_at_each_step else losses.sum()
        return (h, total + loss, count + mask.sum()), None

    inputs = jax.random.split(key, LENGTH), *(array.swapaxes(0, 1) for array in batch)
    (_, total, count), _ = lax.scan(cell, (jnp.zeros_like(batch.x[:, 0]), 1.0, 0), inputs)
    return total / count, ()


def mean_at_each_step(weights, key, batch):
    return recurrent(weights, key, batch, mean_at_each_step=True)


def mean_in_a_branch(weights, key, batch):
    def mean():
        return masked_mean(weights, key, batch)[0]

    return lax.cond(batch.mask.any(), mean, lambda: 0.0), ()


def one_example_at_a_time(weights, key, batch):
    keys = jax.random.split(key, len(batch.x))
    y = lax.map(lambda pair: network(weights, dropout(*pair)), (keys, batch.x))
    return jnp.sum(y**2), ()


def printing_in_a_scan(weights, key, batch):
    def layer(x, weight):
        jax.debug.callback(lambda _: None, x, ordered=True)
        return jnp.tanh(x @ weight), None

    return lax.scan(layer, batch.x, jnp.stack(weights))[0].mean(), ()


def convolutions(weights, key, batch):
    layout = "NWC", "WIO", "NWC"
    y = lax.conv_general_dilated(batch.x, jnp.stack(weights), (1,), "SAME", None, None, layout)
    y = lax.conv_general_dilated(y, weights[0][:, None], (1,), "SAME", None, None, layout, WIDTH)
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME")
    table = weights[2][batch.labels]
    return jnp.mean(y**2) + jnp.mean(jax.vmap(jnp.convolve)(table[:, 0], y[:, 0])), ()


def kernels_without_a_rule(weights, key, batch):
    y = network(weights, batch.x)
    doubled = jax.pure_callback(lambda x: 2 * x, jax.typeof(batch.x), batch.x)
    solved = jnp.linalg.solve(y[:, :WIDTH] + 5 * jnp.eye(WIDTH), doubled[:, :WIDTH])
    return jnp.abs(jnp.fft.fft(y)).mean() + jnp.mean(solved**2), ()


KEPT = [
    masked_mean,
    two_counts_and_a_penalty,
    weights_from_a_histogram,
    standardised_targets,
    metrics,
    own_rows,
    merged_axes,
    random_mask,
    other_generators,
    draws_in_a_scan,
    draws_in_branches,
    while_loops,
    recurrent,
    mean_at_each_step,
    mean_in_a_branch,
    one_example_at_a_time,
    printing_in_a_scan,
    convolutions,
    kernels_without_a_rule,
]
