"""Attention that is written out gets cuDNN's kernel, if that gives the same, and nothing else does.

The cases are the same on a GPU and on the CPU, where a stand-in computes what cuDNN would.
"""

import re
from contextlib import nullcontext
from functools import partial
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cudnn_stand_in import standing_in
from flax import linen
from jax import lax
from libraries import library

from shoehorn.profiler import _jax, _passes, fit
from shoehorn.profiler._fit import compiler, dispatch, verify
from shoehorn.profiler._ir import flatten

on_gpu = jax.default_backend() == "gpu"
BATCH, LENGTH, HEADS, FEATURES = SHAPE = 2, 32, 4, 16
CAUSAL = np.tri(LENGTH, dtype=bool)
# The second example is padded on the left, so that a causal mask leaves its first rows no key.
IS_TOKEN = np.stack([np.arange(LENGTH) < 20, np.arange(LENGTH) >= 5])
bfloat16 = jnp.bfloat16


@pytest.fixture(scope="module", autouse=True)
def cudnn():
    with nullcontext() if on_gpu else standing_in():
        yield


def normal(*shape, seed=0, dtype=bfloat16):
    return jnp.array(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def arrays(query=SHAPE, key=None, dtype=bfloat16):
    shapes = query, key or query, key or query
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def with_gradient(function):
    def step(inputs, is_token):
        outputs, pull_back = jax.vjp(lambda *x: function(*x, is_token), *inputs)
        like = partial(jax.tree.map, lambda x: normal(*x.shape, seed=9, dtype=x.dtype))
        return outputs, pull_back(like(outputs))

    return step


def alone(function):
    return lambda inputs, is_token: function(*inputs, is_token)


def assert_close(results, expected):
    for result, own in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert (result.shape, result.dtype) == (own.shape, own.dtype)
        result, own = np.asarray(result, np.float32), np.asarray(own, np.float32)
        np.testing.assert_array_equal(np.isnan(result), np.isnan(own))
        error, own = np.nan_to_num(result - own), np.nan_to_num(own)
        assert np.linalg.norm(error) <= 0.03 * np.linalg.norm(own)
        assert abs(error).max() <= 0.08 * abs(own).max()


def kernels_in(equations):
    kernels = set()
    for equation in _jax.all_equations(equations):
        if way := re.match("dot_product_attention_(fwd|bwd)", equation.primitive.name):
            has_bias, mask = equation.params["variadic_args"][0], equation.params["mask_type"]
            kernels.add((way[1], "bias" if has_bias else mask.name.lower()))
    return kernels


def both(mask):
    return {("fwd", mask), ("bwd", mask)}


def check(step, inputs):
    """Fits it as if it didn't fit as it is. Returns the kernels of that program, by their masks."""
    programs = []

    def emit(*arguments):
        programs.append(_passes.emit_jaxpr(*arguments))
        return programs[-1]

    with (
        mock.patch.object(dispatch, "compile_if_it_fits", return_value=None),
        mock.patch.object(verify.Program, "_fits_as_jit", return_value=False),
        mock.patch.object(compiler, "emit_jaxpr", emit),
    ):
        results = fit(step, "1GiB")(inputs, IS_TOKEN)
    assert_close(results, jax.jit(step)(inputs, IS_TOKEN))
    return kernels_in(_jax.unpack_jaxpr(programs[-1])[0].eqns)


def written_out(logits=lambda s, _: s, softmax=jax.nn.softmax, weights=lambda w: w):
    def attend(query, key, value, is_token):
        scores = jnp.einsum("btnh,bsnh->bnts", query, key) * query.shape[-1] ** -0.5
        made = weights(softmax(logits(scores, is_token))).astype(value.dtype)
        return jnp.einsum("bnts,bsnh->btnh", made, value)

    return attend


def jaxs(**options):
    return lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, **options)


def causal(scores, _):
    return jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)


def padded(fill):
    return lambda scores, is_token: jnp.where(is_token[:, None, None] & CAUSAL, scores, fill)


def by_hand(logits):
    exponentials = jnp.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def with_its_own_rule(logits):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(logits)


def heads_first(query, key, value, _):
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    future = jnp.triu(jnp.full((LENGTH, LENGTH), -1e9, query.dtype), 1)
    return by_hand(query @ key.mT / jnp.sqrt(FEATURES) + future) @ value


def keys_first(query, key, value, _):
    """NumPy's number makes the keys float32, and all that follows."""
    scores = jnp.einsum("bsnh,btnh->bstn", key / np.sqrt(FEATURES), query)
    is_future = jnp.arange(LENGTH)[:, None, None] > jnp.arange(LENGTH)[:, None]
    weights = jax.nn.softmax(jnp.where(is_future, jnp.finfo(scores.dtype).min, scores), 1)
    return jnp.einsum("bstn,bsnh->btnh", weights, value).astype(value.dtype)


def repeated_heads(query, key, value, is_token):
    key, value = (jnp.repeat(x, HEADS // x.shape[2], 2) for x in (key, value))
    buffer = np.tri(2 * LENGTH, dtype=np.float32)[None, None]
    mask = lambda s, _: jnp.where(jnp.array(buffer)[..., :LENGTH, :LENGTH] == 0, -1e9, s)  # noqa: E731
    return written_out(mask)(query, key, value, is_token)


def with_gradient_times(factor):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (factor(cotangent),))
    return scaled


def linens(query, key, value, is_token, *, pads=False, **options):
    mask = linen.make_causal_mask(is_token)
    if pads:
        mask = linen.combine_masks(mask, linen.make_attention_mask(is_token, is_token))
    return linen.dot_product_attention(query, key, value, mask=mask, **options)


def in_scan(attend):
    def layers(query, key, value, is_token):
        def layer(x, gain):
            return x + attend(x * gain, key * gain, value * gain, is_token), None

        return lax.scan(layer, query, jnp.array([0.5, -0.25, 1], query.dtype))[0]

    return layers


def saving(policy, attend):
    return jax.checkpoint(attend, policy=getattr(jax.checkpoint_policies, policy))


GROUPED = {"key": (BATCH, LENGTH, 2, FEATURES)}
WINDOW = CAUSAL & ~np.tri(LENGTH, k=-8, dtype=bool)
# A function, the kernel's mask, and what differs in the arrays.
FUSED = {
    "JAX, grouped": (jaxs(is_causal=True, implementation="xla"), "causal", GROUPED),
    "JAX, causal across lengths": (jaxs(is_causal=True), "bias", {"key": (2, 48, 4, 16)}),
    "JAX, a mask for each head": (
        lambda q, k, v, t: jax.nn.dot_product_attention(
            q, k, v, mask=t[:, None, None] & np.stack([CAUSAL, WINDOW, WINDOW.T, ~CAUSAL])
        ),
        "bias",
        GROUPED,
    ),
    "JAX, lengths": (
        lambda q, k, v, t: jax.nn.dot_product_attention(
            q, k, v, query_seq_lengths=t.sum(1), key_value_seq_lengths=t.sum(1)
        ),
        "bias",
        {},
    ),
    "heads first, added mask": (heads_first, "causal", {}),
    "keys first, float32 inside": (keys_first, "causal", {}),
    "a window in float16": (
        written_out(lambda s, _: jnp.where(WINDOW, s, jnp.finfo(s.dtype).min), with_its_own_rule),
        "bias",
        {"dtype": np.float16},
    ),
    "softmax's own mask": (
        written_out(softmax=partial(jax.nn.softmax, where=CAUSAL)),
        "causal",
        {},
    ),
    "empty rows are averages": (written_out(padded(-1e9), by_hand), "bias", {}),
    "empty rows are NaN": (written_out(padded(-jnp.inf)), "bias", {}),
    "constant empty rows": (written_out(lambda s, _: jnp.where(CAUSAL, -1e9, s)), "bias", {}),
    "no gradient for the weights": (written_out(causal, weights=lax.stop_gradient), "causal", {}),
    "a reversed gradient": (
        written_out(lambda s, _: with_gradient_times(lambda x: -2 * x)(s)),
        "no_mask",
        {},
    ),
    # With queries and keys swapped, its output is what the kernel gives as the values' gradient.
    "softmax over the queries": (
        written_out(softmax=partial(jax.nn.softmax, axis=2)),
        "no_mask",
        {},
    ),
    "checkpointed": (jax.checkpoint(linens), "causal", {}),
    "scanned": (in_scan(keys_first), "causal", {}),
    "scanned, padded": (in_scan(partial(linens, pads=True)), "bias", {}),
    "scanned, with its products": (in_scan(saving("dots_saveable", linens)), "causal", {}),
    "scanned, checkpointed": (in_scan(jax.checkpoint(repeated_heads)), "causal", GROUPED),
}


@pytest.mark.parametrize(("attend", "mask", "options"), FUSED.values(), ids=FUSED)
def test_attention_is_fused_with_its_gradient(attend, mask, options):
    assert check(with_gradient(attend), arrays(**options)) == both(mask)


def test_inference_is_fused_in_a_scan_with_odd_lengths_and_one_key_head():
    attend = in_scan(jaxs())
    assert check(alone(attend), arrays((2, 37, 4, 64), (2, 77, 1, 64))) == {("fwd", "no_mask")}


def test_the_nan_of_a_padded_key_stays_hidden():
    query, key, value = arrays()
    inputs = query, jnp.where(IS_TOKEN[..., None, None], key, jnp.nan), value
    assert check(alone(written_out(padded(-1e9))), inputs) == {("fwd", "bias")}


def test_wide_heads_are_right_whether_or_not_the_gpu_has_a_kernel():
    kernels = check(with_gradient(jaxs(is_causal=True)), arrays((1, 64, 2, 256)))
    is_hopper = not on_gpu or jax.devices()[0].compute_capability == "9.0"
    assert kernels == (both("causal") if is_hopper else set())


def test_equinoxs_layer_under_vmap():
    layer = eqx.nn.MultiheadAttention(HEADS, 64, dtype=bfloat16, key=jax.random.key(0))
    weights, rest = eqx.partition(layer, eqx.is_array)

    def attend(weights, x, _):
        return jax.vmap(lambda x: eqx.combine(weights, rest)(x, x, x, CAUSAL))(x)

    assert check(with_gradient(attend), (weights, normal(BATCH, LENGTH, 64))) == both("causal")


def test_nnxs_layer():
    nnx = library("flax.nnx")
    layer = nnx.MultiHeadAttention(HEADS, 64, dtype=bfloat16, decode=False, rngs=nnx.Rngs(0))
    structure, weights = nnx.split(layer)
    step = with_gradient(lambda x, _: nnx.merge(structure, weights)(x))
    assert check(step, [normal(BATCH, 197, 64)]) == both("no_mask")


def returning(index):
    def attend(query, key, value, _):
        scores = jnp.einsum("btnh,bsnh->bnts", query, key)
        weights = jax.nn.softmax(scores)
        extras = weights, (weights**2).mean(), jax.nn.logsumexp(scores, -1)
        return jnp.einsum("bnts,bsnh->btnh", weights, value), extras[index]

    return attend


def second_derivative(query, key, value, is_token):
    return jax.grad(lambda q: (written_out()(q, key, value, is_token) ** 2).sum())(query)


def straight_through(weights):
    return weights + lax.stop_gradient((weights > 0.1) - weights)


def without_the_sums_gradient(logits):
    exponentials = jnp.exp(logits)
    return exponentials / lax.stop_gradient(exponentials.sum(-1, keepdims=True))


def with_another_gradient(index):
    """The gradient is that of attention on another array."""

    def attend(query, key, value, _):
        other = jax.custom_jvp(lambda x, w: x @ w)
        other.defjvp(lambda x, t: (x[0] @ x[1], t[0] @ jnp.flip(x[1], -1) + x[0] @ t[1]))
        query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
        first, second = (other, jnp.matmul) if index else (jnp.matmul, other)
        return second(jax.nn.softmax(first(query, key.mT)), value)

    return attend


DROPOUT = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
LEFT_ALONE = {
    "weights are returned": (returning(0), {}),
    "a loss on the weights": (returning(1), {}),
    "a loss on the scores": (returning(2), {}),
    "dropout": (partial(linens, **DROPOUT), {}),
    "a bias": (
        lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, q[:, :, 0, 0][:, None, None]),
        {},
    ),
    "a constant bias": (written_out(lambda s, _: s - np.arange(LENGTH, dtype="f")), {}),
    "a mild fill": (written_out(lambda s, _: jnp.where(CAUSAL, s, -5)), {}),
    "a fill that is scaled away": (written_out(lambda s, _: jnp.where(CAUSAL, s, -1e5) / 1e5), {}),
    "empty rows, added": (written_out(lambda s, t: s + padded(-1e9)(0, t)), {}),
    "constant empty rows, added": (written_out(lambda s, _: s - 1e9 * CAUSAL), {}),
    "empty rows of two fills": (written_out(lambda s, t: padded(-1e9)(causal(s, t), t)), {}),
    "empty rows are zero": (
        lambda q, k, v, t: written_out(softmax=partial(jax.nn.softmax, where=t[:, None, :, None]))(
            q, k, v, t
        ),
        {},
    ),
    "a mask from the scores": (written_out(lambda s, _: jnp.where(s > 0, s, -1e9)), {}),
    "a mask after the softmax": (written_out(weights=lambda w: jnp.where(CAUSAL, w, 0)), {}),
    "soft-capping": (written_out(lambda s, _: 2 * jnp.tanh(s / 2)), {}),
    "negated scores": (written_out(lambda s, _: -s), {}),
    "transposed in between": (
        written_out(softmax=lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[..., None, :]),
        {},
    ),
    "straight through": (written_out(weights=straight_through), {}),
    "a clipped gradient": (written_out(weights=with_gradient_times(partial(jnp.clip, max=1))), {}),
    "half a gradient": (written_out(softmax=without_the_sums_gradient), {}),
    "other values in the gradient": (with_another_gradient(0), {}),
    "other keys in the gradient": (with_another_gradient(1), {}),
    "a second derivative": (second_derivative, {}),
    "float32": (written_out(), {"dtype": np.float32}),
    "float32 from 16 bits": (lambda *x: written_out()(*(own.astype("f") for own in x)), {}),
    "an odd head size": (jaxs(), {"query": (2, 32, 4, 20)}),
    "odd lengths with a bias": (jaxs(local_window_size=3), {"query": (2, 33, 4, 16)}),
    "one query": (jaxs(), {"query": (2, 1, 4, 16), "key": SHAPE}),
    "scanned, with dropout": (in_scan(partial(linens, **DROPOUT)), {}),
}


def graph_of(step, *arguments):
    return flatten(
        jax.make_jaxpr(step)(*arguments), platform=_jax.lowering_platform(jax.devices()[0])
    )


@pytest.mark.parametrize(("attend", "options"), LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_a_near_miss_is_left_as_it_is(attend, options):
    graph = graph_of(with_gradient(attend), arrays(**options), IS_TOKEN)
    assert _passes.fuse_attention(graph, partial(_jax.cudnn_runs, jax.devices()[0])) is graph


def test_only_the_layer_that_is_attention_is_fused():
    def layers(query, key, value, is_token):
        x, weights = returning(0)(query / 4, key, value, is_token)
        return linens(x, key, value, is_token), weights

    assert check(with_gradient(layers), arrays()) == both("causal")


def test_a_kernel_that_does_not_compile_is_not_used():
    graph = graph_of(alone(jaxs(scale=0.123)), arrays(), IS_TOKEN)
    refusal = jax.errors.JaxRuntimeError("No execution plans support the graph.")
    with mock.patch.object(jax.stages.Lowered, "compile", side_effect=refusal):
        assert _passes.fuse_attention(graph, partial(_jax.cudnn_runs, jax.devices()[0])) is graph


class Layers(linen.Module):
    @linen.compact
    def __call__(self, x):
        mask = linen.make_causal_mask(x[..., 0])
        for _ in range(2):
            x += linen.MultiHeadAttention(HEADS, dtype=bfloat16, use_bias=False)(x, mask=mask)
        return (x.astype(np.float32) ** 2).mean()


@pytest.fixture(scope="module")
def model():
    """On a GPU, large beside cuBLAS's workspace and the pool's pages."""
    x = normal(*((8, 1024) if on_gpu else (2, 256)), 64)
    return jax.value_and_grad(Layers().apply), jax.jit(Layers().init)(jax.random.key(0), x), x


def test_a_budget_is_met_by_the_kernel_and_the_plan_says_so(model):
    step, *arguments = model
    fitted = fit(step, "40%")
    assert_close(fitted(*arguments), jax.jit(step)(*arguments))
    if on_gpu:
        assert "fmhaSoftmaxBackward" in fitted.lower(*arguments).as_text()
    assert re.search(r"iB  fused +test_attention.py:\d+  attention", str(fitted.plan(*arguments)))


@pytest.mark.parametrize(("budget", "policy"), [("100%", "auto"), ("90%", "offload")])
def test_nothing_is_fused_if_the_step_fits_or_may_not_recompute(model, budget, policy):
    step, *arguments = model
    assert "fused" not in str(fit(step, budget, policy=policy).plan(*arguments))
