"""Tiles keep `jax.jit`'s accumulators, contexts, weak types and signs of zero."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from large_steps import SCALE
from steps import seeds
from tilings import assert_same_bits, check_exactly, results_of, tiled_forms, unrolled

from shoehorn.profiler import HostArray, fit
from shoehorn.profiler._ir.from_jaxpr import flatten
from shoehorn.profiler._ir.graph import evaluate

ON_CPU = jax.default_backend() == "cpu"
PRESETS = lax.DotAlgorithmPreset
LAYOUT = "NWC", "WIO", "NWC"
ROWS = 6000
FLOATS = """
    float32 bfloat16 float16 float8_e4m3fn float8_e5m2 float8_e4m3 float8_e3m4 float8_e4m3fnuz
    float8_e5m2fnuz float8_e4m3b11fnuz complex64
""".split()  # noqa: SIM905


def cancelling(seed, *shape):
    """Small whole numbers, of one sign in each half. Their sums are exact in 32 bits, and small in
    the end, while a partial one is past the precision of any narrower type."""
    rng = np.random.default_rng(seed)
    half = rng.choice([3, 4, 5, 6, 7], (ROWS // 2, *shape))
    rows = np.concatenate([half, -rng.permutation(half)])
    rows[-1] = -4
    return rows.astype(np.float32)


def product(x, precision=None):
    return lax.dot_general(x, jnp.ones_like(x), (((0,), (0,)), ((), ())), precision)


def kernel_gradient(images, groups=1):
    def convolved(kernel):
        return lax.conv_general_dilated(images, kernel, (1,), "VALID", None, None, LAYOUT, groups)

    kernel = jnp.zeros((1, 2 // groups, 2), images.dtype)
    return jax.vjp(convolved, kernel)[1](jnp.ones_like(images))[0]


def products(x):
    images = x.reshape(60, -1, 2)
    return product(x), kernel_gradient(images), kernel_gradient(images, 2), kernel_gradient(x[None])


def can_convolve(dtype):
    """A GPU's XLA has no such kernels for 8 bits."""
    return ON_CPU or jnp.dtype(dtype).itemsize > 1


def adds_up(op, rule):
    return rule.totals and rule.length > 2


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_that_cancel_are_rounded_once(dtype):
    x = cancelling(FLOATS.index(dtype), 2)
    total = x.sum(0).astype(dtype)
    columns = np.stack([total, total], 1)
    exact = [columns, columns[None], total[None, None], columns[None]]
    options = {"arguments": [x.astype(dtype)], "counts": (3,), "only": adds_up}
    if can_convolve(dtype):
        tried = check_exactly(products, **options, expected=exact)
        assert tried == {"dot_general": 1, "conv_general_dilated": 5}
    else:
        assert check_exactly(product, **options, expected=exact[:1])
    assert check_exactly(lambda x: lax.reduce_sum(x, (0,)), **options, expected=[total])


@pytest.mark.skipif(not ON_CPU, reason="a GPU scatters in no fixed order")
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_scatter_adds_as_xla_does(dtype):
    def scattered(x):
        return jnp.zeros((3, 2), x.dtype).at[np.ones(ROWS, int)].add(x)

    assert check_exactly(scattered, [cancelling(0, 2).astype(dtype)], only=adds_up)


@pytest.mark.parametrize(
    ("dtype", "preset"),
    [
        ("bfloat16", PRESETS.BF16_BF16_F32),
        ("bfloat16", PRESETS.DEFAULT),
        ("float16", PRESETS.F16_F16_F16),
        ("float16", PRESETS.F32_F32_F32),
        ("float32", PRESETS.F16_F16_F16),
        ("float32", PRESETS.BF16_BF16_F32_X3),
    ],
    ids=str,
)
def test_a_product_with_an_algorithm_is_rounded_once(dtype, preset):
    if preset == PRESETS.F16_F16_F16 and not ON_CPU:
        pytest.skip("a GPU's XLA lacks this algorithm")
    x = cancelling(0, 2)
    exact = [(x.T @ np.ones_like(x)).astype(dtype)]
    named = partial(product, precision=preset)
    assert check_exactly(named, [x.astype(dtype)], (7,), only=adds_up, expected=exact)


def test_a_product_over_two_axes_in_a_loop():
    def inner(x):
        return lax.dot_general(jnp.abs(x), x, (((0, 1), (0, 1)), ((), ()))).T

    x = jnp.ones((2, 4, 5, 4), jnp.bfloat16)
    graph = flatten(jax.jit(inner).trace(x[0]).jaxpr)
    tiled = next(form for _, _, form in tiled_forms(graph, (2,), adds_up))
    results = lax.map(lambda x: evaluate(tiled.ops, tiled.constants | {0: x})[tiled.results[0]], x)
    np.testing.assert_array_equal(results, np.full((2, 4, 4), 20))


def test_a_product_that_adds_in_64_bits_has_a_total_of_64_bits():
    x = np.float32([[2**30] * 2, [1] * 2, [1] * 2, [-(2**30)] * 2])
    named, exact = partial(product, precision=PRESETS.F64_F64_F64), [np.full((2, 2), 2.0)]
    assert check_exactly(named, [x], (2,), only=adds_up, expected=exact)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_partial_product_may_lie_outside_the_range_of_its_type(dtype):
    x = np.repeat([16, 1 / 16], 8).astype(dtype)
    expected = [np.ones((), dtype)]
    assert check_exactly(lambda x: lax.reduce_prod(x, (0,)), [x], (2,), expected=expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "complex64", "bool"])
def test_a_lookup_keeps_the_bits_of_its_table(dtype):
    table = np.float32([-0.0, 0.0, np.inf, -1, np.nan, -0.0, -np.inf]).astype(dtype)
    rows = np.random.default_rng(0).integers(-9, 9, 40)
    tried = check_exactly(
        lambda t: t.at[rows].get(mode="clip"), [table], only=lambda _, w: w.totals
    )
    assert tried["gather"]


@pytest.mark.parametrize("count", [2, 6])
def test_sums_of_negative_zeros(count):
    def sums(x):
        y = lax.conv_general_dilated(
            x[None], jnp.ones((1, 6, 3)), (1,), "VALID", None, None, LAYOUT
        )
        return x.sum(0), x.max(0), x.min(), x.prod(1), x @ jnp.ones(6), x.at[[0] * 6,].add(x), y

    # XLA's own kernels for convolutions of different shapes don't agree on that sign.
    def is_ours(op, rule):
        return rule.totals or op.name != "conv_general_dilated"

    assert check_exactly(sums, [np.full((6, 6), -0.0, np.float32)], (count,), only=is_ours)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float8_e4m3fn"])
def test_rewritten_gradients_keep_types_and_signs(dtype):
    rng = np.random.default_rng(0)
    x, labels = -rng.integers(1, 4, (3, 8)).astype(np.float32), rng.integers(0, 8, (3, 1))

    def picked(x):
        lowest = jnp.finfo(dtype).min if x.itemsize == 1 else -np.inf
        pooled = lax.reduce_window(
            x, np.array(lowest, dtype), lax.max, (1, 2), (1, 2), [(0, 0), (1, 1)]
        )
        return pooled, jnp.take_along_axis(x, labels, 1)

    def gradients(x):
        outputs, pull = jax.vjp(picked, x.astype(dtype))
        return [pull(tuple(jnp.full_like(y, seed) for y in outputs))[0] for seed in (-0.0, 1)]

    with jax.enable_x64(dtype == "float64"):
        jaxpr, results = jax.jit(gradients).trace(x).jaxpr, jax.jit(gradients)(x)
    graph = flatten(jaxpr)
    assert {"select_and_scatter_add", "scatter-add"}.isdisjoint(op.name for op in graph.ops)
    env = jax.jit(lambda x: evaluate(graph.ops, graph.constants | {0: x}))(x)
    for value, expected in zip(graph.results, results, strict=True):
        assert jax.typeof(env[value]) == jax.typeof(expected)
        assert_same_bits(env[value], expected)


@pytest.mark.parametrize("partitionable", [False, True])
@pytest.mark.parametrize("shape", [(5, 7), (6, 4)], ids=str)
def test_a_draw_has_the_bits_of_its_own_context(partitionable, shape):
    def draws(key):
        with jax.threefry_partitionable(partitionable):
            return [jax.random.bits(key, shape, f"u{size}") for size in (1, 2, 4, 8)]

    with jax.threefry_partitionable(not partitionable), jax.enable_x64(True):
        assert check_exactly(draws, [jax.random.key(1)], (2,))["random_bits"] == 8


def test_weak_types_stay_weak():
    def weak(number):
        x = lax.broadcast(number, (4, 6))
        rows = np.array([3, 0, 1])
        sums = lax.reduce_sum(x, (0,)), lax.dot(x, x.T), lax.reduce_max(x, (1,))
        return *sums, x[rows], x.at[rows].add(x[:3]), lax.pad(x, number, [(9, 1, 0)] * 2), x + x

    assert all(x.weak_type for x in jax.jit(weak)(2.0)[::2])
    assert check_exactly(weak, [2.0]).total() > 20


def test_the_users_rules_of_promotion_are_not_applied_to_tiles():
    def step(x, rows):
        drawn = jax.random.bits(jax.random.key(0), (4, 5))
        return x.at[rows].add(x[rows]), lax.reduce_sum(x, (0,)), drawn, lax.iota(np.int8, 7)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert check_exactly(step, [jnp.ones((6, 4), jnp.bfloat16), np.int32([5, 0, 2])])


def random_program(seed):
    """Of small whole numbers, so that every sum is exact until its one rounding."""
    rng = np.random.default_rng(seed)
    dtype, shape = jnp.dtype(rng.choice(FLOATS[:-1])), (64, 8)
    partitionable, wide = rng.random(2) < 0.5

    def small(x):
        return jnp.clip(jnp.round(x.astype(np.float32)), -3, 3).astype(dtype)

    def noise(x, w):
        with jax.threefry_partitionable(bool(partitionable)):
            bits = jax.random.bits(jax.random.key(seed), shape, np.uint8)
        return jnp.where(bits > 99, x, -x)

    def through_64_bits(x, w):
        with jax.enable_x64(bool(wide)):
            y = x.astype(float) + 2.0**30
            return small(y - 2.0**30 + x.astype(float))

    def convolved(x, w):
        images, kernel = x.reshape(4, -1, 8), jnp.stack([w, w.T])
        if not can_convolve(dtype):
            images, kernel = images.astype(np.float32), kernel.astype(np.float32)
        y, pull = jax.vjp(
            lambda k: lax.conv_general_dilated(images, k, (1,), "SAME", None, None, LAYOUT), kernel
        )
        return small(small(y).reshape(shape) @ small(pull(images)[0][0]))

    operations = [
        noise,
        through_64_bits,
        convolved,
        lambda x, w: small(x @ w),
        lambda x, w: small(x @ small(x.T @ jnp.abs(x))),
        lambda x, w: x[np.arange(64) * 7 % 64] * jnp.asarray(-1, dtype),
        lambda x, w: small(jnp.where(x > 0, 2.0, -0.0)),
    ]
    chosen = rng.choice(len(operations), 3)

    def program(x, w):
        for number in chosen:
            x = operations[number](x, w)
        return x, x.T @ jnp.abs(x), jnp.where(x > 0, 1.0, -0.0)

    return program, [rng.integers(-3, 4, own).astype(dtype) for own in (shape, (8, 8))]


def under_jit(program, arguments):
    try:
        return jax.jit(program)(*arguments)
    except jax.errors.JaxRuntimeError as error:
        if ON_CPU:
            raise
        pytest.skip(f"a GPU's XLA lacks a kernel for this type: {error}")


@pytest.mark.parametrize("seed", seeds(6))
def test_a_random_program_of_any_type_has_jits_bits_in_tiles(seed):
    program, arguments = random_program(seed)
    tiled = unrolled(flatten(jax.jit(program).trace(*arguments).jaxpr), 900)
    assert tiled.is_tiled
    expected = under_jit(program, arguments)
    results = jax.jit(lambda *leaves: results_of(tiled, leaves))(*arguments)
    for ours, theirs in zip(results, expected, strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert_same_bits(ours, theirs)


def factors():
    rng = np.random.default_rng(0)
    return rng.standard_normal((1024 * SCALE, 8), np.float32), rng.standard_normal((8, 512), "f")


def test_fit_keeps_64_bit_mode_for_the_lines_that_ask_for_it(pool):
    def step(a, b):
        h = a @ b + 3000
        with jax.enable_x64(True):
            h = h.astype(np.float64) + np.linspace(0, 1e-9, h.shape[1])
            variance = (h * h).mean(1) - h.mean(1) ** 2
        return variance, jnp.sin(a).sum()

    fitted, arguments = fit(step, SCALE * 2 << 20), factors()
    assert " tiled " in str(fitted.plan(*arguments))
    for ours, theirs in zip(fitted(*arguments), jax.jit(step)(*arguments), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_allclose(ours, theirs, 1e-3)


def test_fit_fills_a_weak_result_tile_by_tile(pool):
    def step(a, b):
        # A GPU's cummax keeps the sign of a zero for some shapes only.
        return lax.cummax(jnp.where(a @ b > 0, 1.0, -0.0 if ON_CPU else -1.0), 1)

    a, b = map(np.sign, factors())
    fitted, arguments = fit(step, SCALE * 11 << 20), (np.tile(a, (4, 1)), b)
    assert " tiled " in str(fitted.plan(*arguments))
    ours, theirs = fitted(*arguments), jax.jit(step)(*arguments)
    assert ours.weak_type
    assert jax.typeof(ours) == jax.typeof(theirs)
    assert_same_bits(ours, theirs)


def test_weak_state_that_is_updated_in_tiles_on_the_host_becomes_strong(pool):
    def step(w, x):
        return w - jax.grad(lambda w: jnp.sin(x @ w).sum())(w)

    fitted = fit(step, SCALE * 3 << 20, offload_state=True, donate_argnums=0)
    w = fitted(jnp.full((512, 2048 * SCALE), 0.5), np.ones((2, 512), np.float32))
    assert isinstance(w, HostArray)
    scaled = fit(lambda w, x: w[:1, :1] * x)(w, jnp.ones((), jnp.bfloat16))
    assert scaled.dtype == np.float32
