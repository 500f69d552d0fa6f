"""The gradient of a maximum finds its place, however what is computed again rounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import graph_of
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import assert_same, need_of, seeds
from tilings import check_exactly, compiled_results_of

from shoehorn.profiler import fit
from shoehorn.profiler._ir import evaluate

SEGMENTS = np.array([2, 0, 2, 9, 0, 2], np.int32)


def gradient_of(select):
    return jax.grad(lambda x: (select(x * 2) ** 2).sum())


def equal_to(select):
    def compare(x):
        x *= 2
        return x == select(x), select(x) > x

    return compare


GRADIENTS = {
    "rows": lambda x: x.max(1),
    "two axes": lambda x: x.min((0, 2), keepdims=True),
    "all": jnp.max,
    "segments": lambda x: jnp.maximum(jax.ops.segment_max(x, SEGMENTS, 4), -9),
    "onto values": lambda x: jnp.full((3, 6, 4), -1, x.dtype).at[SEGMENTS].min(x),
    "elementwise": lambda x: jnp.minimum(jnp.maximum(x, 0.3), 1 + x[:1] / 9),
}
COMPARISONS = {
    "mask": lambda x: x.max(2, keepdims=True),
    "detached": lambda x: lax.stop_gradient(x).max(2, keepdims=True),
    "flattened": lambda x: x.reshape(6, -1).max(1)[:, None, None],
    "quantile": lambda x: jnp.sort(x, None)[100],
    "transposed": lambda x: lax.reshape(x, (6, 24), (1, 0, 2)).max(1)[:, None, None],
    "across": lambda x: x.max(1)[None],
    "threshold": lambda x: lax.top_k(x, 2)[0][..., -1:],
    "median": lambda x: jnp.sort(x, 1)[:, 3:4],
    "descending": lambda x: jnp.sort(x, descending=True)[..., 1:2],
    "peaks": lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 3, 1), (1, 1, 1), "SAME"),
    "unpooled": lambda x: jnp.broadcast_to(
        lax.reduce_window(x, np.inf, lax.min, (1, 2, 1), (1, 2, 1), "VALID")[:, :, None],
        (6, 3, 2, 4),
    ).reshape(x.shape),
    "records": lambda x: lax.cummin(x, 1, reverse=True),
    "label": lambda x: jnp.take_along_axis(x, jnp.arange(36).reshape(6, 6, 1) % 5, 2),
}
PROGRAMS = {name: gradient_of(own) for name, own in GRADIENTS.items()}
PROGRAMS |= {name: equal_to(own) for name, own in COMPARISONS.items()}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("seed", seeds(2))
def test_ties_infinities_and_nans_are_jits(name, seed):
    rng, program = np.random.default_rng(seed), PROGRAMS[name]
    special = [np.inf, -np.inf, np.nan, -0.0] if seed % 2 else []
    x = rng.choice([*range(-2, 3)] * 6 + special, (6, 6, 4)).astype(["f", jnp.bfloat16][seed % 2])
    graph = graph_of(program, lambda: [x], ())
    found = compiled_results_of(graph, [x])
    for ours, theirs in zip(found, jax.tree.leaves(jax.jit(program)(x)), strict=True):
        np.testing.assert_array_equal(ours.astype("f"), theirs.astype("f"))


@pytest.mark.parametrize(
    ("name", "has_ties"),
    [(name, False) for name in PROGRAMS if name not in ("across", "transposed")]
    + [(name, True) for name in ("rows", "two axes", "all", "segments", "mask", "peaks")],
)
def test_the_array_may_differ_by_a_bit_once_its_selection_is_made(name, has_ties):
    x, program = np.random.default_rng(0).standard_normal((6, 6, 4), np.float32), PROGRAMS[name]
    if has_ties:
        x[2], x[:, 5], x[..., 3] = x[0], x[:, 0], x[..., 1]
        x = x.round(0) + np.float32(0.3)
    assert_same(with_a_bit_changed(program, x), jax.tree.leaves(jax.jit(program)(x)))


@pytest.mark.parametrize("name", ["segments", "peaks"])
def test_float64_may_differ_by_a_bit_and_is_told_apart_more_finely_than_float32(name):
    x, program = np.random.default_rng(0).standard_normal((6, 6, 4)), PROGRAMS[name]
    close = 1 + x / 1e9
    with jax.enable_x64(True):
        assert_same(with_a_bit_changed(program, x), jax.tree.leaves(jax.jit(program)(x)))
        found = compiled_results_of(graph_of(program, lambda: [close], ()), [close])
        assert_same(found, jax.tree.leaves(jax.jit(program)(close)))


def with_a_bit_changed(program, x):
    """Runs it as if the doubled array were computed again for its comparisons."""
    graph = graph_of(program, lambda: [x], ())

    def run(x):
        env, doubled = graph.constants | {0: x}, graph.ops[0].outputs[0]
        for op in graph.ops:
            is_late = (
                op.name in ("eq", "ge", "gt", "le", "select_n", "sub") and doubled in op.inputs
            )
            changed = {doubled: jnp.nextafter(env[doubled], 0)} if is_late else {}
            env |= {value: evaluate([op], env | changed)[value] for value in op.outputs}
        return [env[value] for value in graph.results]

    return jax.jit(run)(x)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.uint32, bool])
def test_an_index_is_found_over_tiles_of_its_own_axis(dtype):
    x = np.random.default_rng(0).integers(-3, 3, (11, 5)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[4::3, 0], x[:, 1], x[:, 2] = np.nan, -np.inf, [0.0, -0.0] * 5 + [0.0]
    tried = check_exactly(lambda x: (x.argmax(0), x.argmin(0)), [x], (2, 4))
    assert tried == {"argmax": 4, "argmin": 4}


def chamfer(x, y):
    similarities = x @ y.T / jnp.linalg.norm(x, axis=1)[:, None] * 1.7 + y[:, 0]
    return (similarities.max(0) ** 2).mean() + (similarities.max(1) ** 2).mean()


def pooled(x, y):
    return (jax.nn.gelu(jnp.tanh(x @ y[:99].T / 9) @ jnp.sin(y[:99] @ y.T)).max(0) ** 2).sum()


def segments(x, y):
    messages = x @ y.T * 1.3 + y[:, 0]
    return (jax.ops.segment_max(messages, jnp.arange(len(x)) % 7, 7) ** 2).mean()


def peaks(x, y):
    heat = x @ y.T * 1.3 + y[:, 0]
    highest = lax.reduce_window(lax.stop_gradient(heat), -np.inf, lax.max, (1, 3), (1, 1), "SAME")
    return (jnp.where(heat == highest, heat, 0) ** 2).mean()


def best_of_each(x, y):
    scores = jnp.einsum("ai,bci->abc", x, y[3:].reshape(2, -1, 9)) * 1.3 + x[:, :1, None]
    best = lax.stop_gradient(scores).reshape(len(x), -1).max(1)[:, None, None]
    return (jnp.where(scores == best, scores, 0) ** 2).mean()


def upper_half(x, y):
    scores = x @ y.T * 1.3 + y[:, 0]
    return (jnp.where(scores >= jnp.sort(scores)[:, len(y) // 2, None], scores, 0) ** 2).mean()


@pytest.mark.parametrize("loss", [chamfer, pooled, segments, peaks, best_of_each, upper_half])
def test_fit_gives_the_gradient_of_a_maximum_over_repeated_points(loss, least_tile):
    count = 12_003
    if jax.default_backend() == "cpu":
        count = 1001
        least_tile(128 << 10)
    x, y = np.random.default_rng(0).standard_normal((2, count, 9), np.float32)
    x[-count // 3 :] = x[: -(-count // 3)]
    gradient = jax.grad(loss, (0, 1))
    budget = need_of(jax.jit(gradient), x, y) // 4
    # One operation at a time, since XLA's own fusion can lose the maximum under `jax.jit`.
    assert_same(fit(gradient, budget, policy="recompute")(x, y), gradient(x, y))


@pytest.mark.skipif(len(jax.devices()) < 2, reason="It needs two devices.")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_on_a_mesh(kind):
    def loss(x, w):
        for _ in range(4):
            x = jnp.tanh(jnp.sin(x @ w))
            x = x / (2 + x.max(1, keepdims=True))
        return (x.max() ** 2)[None]

    is_manual = kind == AxisType.Manual
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto if is_manual else kind,))
    if is_manual:
        loss = jax.shard_map(loss, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    rng, gradient = np.random.default_rng(0), jax.grad(lambda x, w: loss(x, w).sum())
    x = jax.device_put(rng.standard_normal((4096, 64), np.float32), NamedSharding(mesh, P("d")))
    w = rng.standard_normal((64, 64), np.float32) / 16
    with jax.set_mesh(mesh):
        fitted = fit(gradient, need_of(jax.jit(gradient), x, w) * 4 // 5)
        assert_same(fitted(x, w), jax.jit(gradient)(x, w))
        assert fitted.plan(x, w).peak_bytes < fitted.plan(x, w).jit_bytes
