"""A step's microbatches give one device's results, or the step is refused with its line."""

import inspect
from functools import partial

import batch_losses
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from batch_losses import KEPT, arguments, network, step_of
from jax import lax
from steps import assert_same

from shoehorn.profiler._cluster.roles import Role
from shoehorn.profiler._cluster.totals import initial, with_share
from shoehorn.profiler._cluster.trace import TrainingStep
from shoehorn.profiler._ir.graph import evaluate


def in_microbatches(step, state, batch, parts):
    """The passes of a pipeline, as loops in one program."""
    traced = TrainingStep(step, state, [batch])
    roles = traced.for_parts(parts)
    graph = roles.graph

    def totals_of(ops, totals, known, leaves):
        def add(sums, microbatch):
            env = evaluate(ops, known | dict(zip(roles.batch, microbatch, strict=True)))
            return {v: with_share(roles.reductions[v], sums[v], env[v]) for v in sums}, None

        first = {v: initial(roles.reductions[v], roles.held_as(v)) for v in totals}
        microbatches = [leaf.reshape(parts, -1, *leaf.shape[1:]) for leaf in leaves]
        return lax.scan(add, first, [*microbatches, np.arange(parts, dtype=np.uint32)])[0]

    def run(state, batch):
        known = graph.constants | dict(enumerate(jax.tree.leaves(state)))
        for counting in roles.countings:
            known |= totals_of(counting.ops, counting.counts, known, jax.tree.leaves(batch))
        passes = [op for op in graph.ops if roles.of.get(op) is not Role.UPDATE]
        known |= totals_of(passes, roles.totals, known, jax.tree.leaves(batch))
        env = evaluate([op for op in graph.ops if roles.of.get(op) in (None, Role.UPDATE)], known)
        results = [env[value] for value in graph.results]
        new, rest = results[: roles.states], results[roles.states :]
        return traced.state_tree.unflatten(new), traced.rest_tree.unflatten(rest)

    return jax.jit(run)(state, batch), traced


@pytest.mark.parametrize("loss_of", KEPT, ids=lambda loss_of: loss_of.__name__)
def test_microbatches_give_one_devices_results(loss_of):
    step, parts = step_of(loss_of), (4, 8, 2)[KEPT.index(loss_of) % 3]
    results, traced = in_microbatches(step, *arguments(), parts)
    assert_same(results, jax.jit(step)(*arguments()), 2e-5)
    assert not traced.has_batch_statistics


@pytest.mark.parametrize(
    "loss_of", [batch_losses.draws_in_a_scan, batch_losses.recurrent, batch_losses.merged_axes]
)
def test_a_microbatch_holds_nothing_of_the_whole_batchs_size(loss_of):
    rows = 7 * 64
    state, batch = arguments(rows)
    roles = TrainingStep(step_of(loss_of), state, [batch]).for_parts(64)
    values = [value for op in roles.graph.ops for value in op.outputs]
    assert max(roles.graph.avals[value].size for value in values) < rows * batch_losses.WIDTH


def test_a_count_that_a_long_scan_carries_is_taken_out_of_it():
    state, batch = arguments()
    roles = TrainingStep(step_of(batch_losses.recurrent), state, [batch]).for_parts(2)
    (counting,) = roles.countings
    assert [op.name for op in roles.graph.ops].count("scan") == 2
    assert "dot_general" not in str([op.equation for op in counting.ops])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("in_a_scan", [False, True])
def test_shares_are_not_rounded_before_they_are_added(dtype, in_a_scan):
    def step(w, x):
        def layer(w):
            if not in_a_scan:
                return x @ w.astype(dtype)
            return lax.scan(lambda _, w: (None, x @ w.astype(dtype)), None, w[None])[1]

        return jax.grad(lambda w: layer(w).astype(np.float32).sum())(w), ()

    half = np.random.default_rng(0).integers(100, 128, (2048, 2))
    x = np.concatenate([half, -half[::-1]])
    x[0] += 1
    (gradient, _), _ = in_microbatches(step, np.zeros((2, 2), "f"), x.astype(dtype), 4)
    np.testing.assert_array_equal(gradient, np.ones((2, 2)))


def two_moments(x, mask):
    mean = x.mean((0, 1))
    return (x - mean) * lax.rsqrt(jnp.maximum(jnp.square(x).mean((0, 1)) - mean**2, 0) + 1e-3)


def masked(x, mask):
    options = {"axis": (0, 1), "where": mask[..., None]}
    return (x - x.mean(**options)) / jnp.sqrt(x.var(**options) + 1e-3)


def only_centred(x, mask):
    return x - x.mean(0)


@pytest.mark.parametrize(
    ("normalise", "form"),
    [
        (two_moments, "scan"),
        (two_moments, "checkpoint"),
        (masked, "loop"),
        (masked, "scan"),
        (only_centred, "loop"),
    ],
)
def test_batch_norm_has_each_microbatchs_own_statistics(normalise, form):
    parts = 2

    def loss_of(weights, key, batch, groups=1):
        def layer(x, weight):
            y = jnp.tanh(x) @ weight
            pairs = zip(jnp.split(y, groups), jnp.split(batch.mask, groups), strict=True)
            return jnp.concatenate([normalise(*pair) for pair in pairs]), y.mean((0, 1))

        if form == "scan":
            y, means = lax.scan(layer, batch.x, jnp.stack(weights))
        else:
            y = batch.x
            for weight in weights:
                y, means = (jax.checkpoint(layer) if form == "checkpoint" else layer)(y, weight)
        return jnp.mean(jnp.sin(y + 1) ** 2, where=batch.mask[..., None]), means

    results, traced = in_microbatches(step_of(loss_of), *arguments(), parts)
    assert_same(results, jax.jit(step_of(partial(loss_of, groups=parts)))(*arguments()))
    assert traced.has_batch_statistics


@jax.custom_vjp
def with_unit_gradient(y):
    return y


with_unit_gradient.defvjp(lambda y: (y, None), lambda _, g: (g / jnp.sqrt(jnp.sum(g**2)),))

DEPENDS = "each example's work or gradient depends on it"
MIXES = "mixes or compares the examples"
REFUSED = [
    (DEPENDS, lambda y: jnp.sqrt(jnp.mean(y**2))),
    (DEPENDS, lambda y: jnp.sqrt(jnp.mean(y**2, (0, 1))).sum()),
    (DEPENDS, lambda y: jnp.sum(y * (y > 0)) / jnp.sum(y > 0)),
    (DEPENDS, lambda y: jnp.sum(y.mean(0) ** 2)),
    (DEPENDS, lambda y: y.var(0).sum()),
    (DEPENDS, lambda y: jnp.sin(y / y.std()).sum()),
    (DEPENDS, lambda y: jnp.sin(y / jnp.exp(y).mean(0)).sum()),
    (DEPENDS, lambda y: jax.nn.softmax(y, 0)[:, 0].sum()),
    (DEPENDS, lambda y: y.max()),
    (DEPENDS, lambda y: jnp.log(lax.scan(lambda c, t: (c + t.sum(), 0), 9.0, y.T)[0])),
    (MIXES, lambda y: jnp.mean(y[:, 0] @ y[:, 0].T)),
    (MIXES, lambda y: jnp.mean(y * jnp.roll(y, 1, 0))),
    (MIXES, lambda y: jnp.mean(y * y[::-1])),
    (MIXES, lambda y: jnp.mean(y * y[np.arange(len(y)) ^ 1])),
    (MIXES, lambda y: jnp.mean(y[0])),
    (MIXES, lambda y: jnp.mean(jnp.cumsum(y, 0))),
    (MIXES, lambda y: jnp.median(y[:, 0, 0])),
    (MIXES, lambda y: jnp.abs(jnp.fft.fft(y, axis=0)).sum()),
    (MIXES, lambda y: jnp.linalg.qr(y[:, 0])[0].sum()),
    (
        MIXES,
        lambda y: lax.scan(lambda c, row: (c / 2 + row, None), y.sum() * 0 + 0 * y[0], y)[0].sum(),
    ),
    ("each time it runs", lambda y: jnp.sum(y * lax.rng_uniform(0.0, 1.0, y.shape))),
]


@pytest.mark.parametrize(("message", "loss_of"), REFUSED)
def test_what_microbatches_cannot_reproduce_is_refused_with_its_line(message, loss_of):
    step = step_of(lambda weights, _, batch: (loss_of(network(weights, batch.x)), ()))
    state, batch = arguments()
    with pytest.raises(ValueError, match=message) as refusal:
        TrainingStep(step, state, [batch])
    assert f"test_microbatches.py:{inspect.getsourcelines(loss_of)[1]}" in str(refusal.value)


def test_a_gradient_that_is_scaled_by_the_whole_batchs_is_refused_beside_batch_norm():
    def loss_of(weights, _, batch):
        y = network(weights, batch.x, partial(two_moments, mask=None))
        return jnp.sin(with_unit_gradient(y)).sum(), ()

    state, batch = arguments()
    with pytest.raises(ValueError, match="gradient of the whole batch"):
        TrainingStep(step_of(loss_of), state, [batch])


def test_clipping_the_gradient_of_each_example():
    def step(weights, x):
        gradient_of = jax.grad(lambda weights, x: network(weights, x).sum())
        gradients = jax.vmap(gradient_of, (None, 0))(weights, x)
        norms = jnp.sqrt(sum(jnp.sum(g**2, (1, 2)) for g in gradients))[:, None, None]
        return [jnp.mean(g / jnp.maximum(norms, 1), 0) for g in gradients], norms.max()

    (weights, _), batch = arguments()
    results, _ = in_microbatches(step, weights, batch.x, 4)
    assert_same(results, jax.jit(step)(weights, batch.x))
