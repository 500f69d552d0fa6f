"""cuDNN's attention on the CPU, by the formulas of FlashAttention, as if on an H100.

Like the real one, it adds the bias to the scaled scores in float32, and its gradient goes by the
output and the statistic that it is given. So it too gets a wholly masked row's gradient wrong.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir

from shoehorn.profiler import _jax

product = partial(np.einsum, optimize=True)


def rounded(x, dtype):
    return x.astype(dtype).astype(np.float32)


def for_each_head(x, query):
    return np.repeat(x, query.shape[2] // x.shape[2], 2)


def logits_of(query, key, bias, *, scale, variadic_args, mask_type, **_):
    logits = np.float32(scale) * product("btnh,bsnh->bnts", query, for_each_head(key, query))
    if variadic_args[0]:
        logits += bias
    if mask_type == cudnn.MaskType.CAUSAL:
        logits = np.where(np.tri(*logits.shape[2:], dtype=bool), logits, -np.inf)
    return logits


def forward(query, key, value, bias, *, dtype, **options):
    logits = logits_of(query, key, bias, **options)
    most = logits.max(-1, keepdims=True)
    exponentials = np.exp(logits - most)
    sums = exponentials.sum(-1, keepdims=True)
    weights = rounded(exponentials / sums, dtype)
    output = product("bnts,bsnh->btnh", weights, for_each_head(value, query))
    return output, (most + np.log(sums))[..., 0]


def backward(query, key, value, bias, statistic, output, cotangent, *, dtype, **options):
    weights = np.exp(logits_of(query, key, bias, **options) - statistic[..., None])
    of_weights = product("btnh,bsnh->bnts", cotangent, for_each_head(value, query))
    means = product("btnh,btnh->bnt", cotangent, output)[..., None]
    of_scores = rounded(options["scale"] * weights * (of_weights - means), dtype)

    def for_key_heads(weights, x):
        each = product("bnts,btnh->bsnh", weights, x)
        return each.reshape(*key.shape[:3], -1, key.shape[3]).sum(3)

    return (
        product("bnts,bsnh->btnh", of_scores, for_each_head(key, query)),
        for_key_heads(of_scores, query),
        for_key_heads(rounded(weights, dtype), cotangent),
    )


def lowering(kernel, context, *operands, **options):
    """It runs in NumPy, so that XLA sees no more of its memory than of cuDNN's."""
    avals, (has_bias, has_bias_gradient) = context.avals_in, options["variadic_args"]
    layout, dtype = cudnn.AttentionLayout(options["layout"]), avals[0].dtype
    cudnn.check_layout(*avals[:3], avals[3] if has_bias else None, *[None] * 6, layout)
    assert {aval.dtype for aval in (*avals[:4], *avals[11:])} == {dtype}
    assert (layout.name, has_bias_gradient, options["dropout_rate"]) == ("BTNH", False, 0)

    def on_the_host(*arrays):
        made = kernel(*(np.asarray(x, np.float32) for x in arrays), dtype=dtype, **options)
        return [x.astype(aval.dtype) for x, aval in zip(made, context.avals_out, strict=False)]

    def call(*arrays):
        return jax.pure_callback(on_the_host, list(context.avals_out), *arrays[:4], *arrays[10:])

    return mlir.lower_fun(call)(context, *operands)


@contextmanager
def standing_in():
    answers = {
        "check_cudnn_version": lambda: 9_12_00,
        "check_compute_capability": lambda least: float(least) <= 9,
        "is_cuda_compute_capability_equal": lambda capability: capability == "9.0",
    }
    with (
        mock.patch.dict(mlir._platform_specific_lowerings["cpu"]),
        mock.patch.multiple(cudnn, **answers),
        mock.patch(
            "shoehorn.profiler._fit.verify.attention_support",
            lambda devices: partial(_jax.cudnn_runs, devices.first),
        ),
    ):
        mlir.register_lowering(
            cudnn._dot_product_attention_fwd_p, partial(lowering, forward), "cpu"
        )
        mlir.register_lowering(
            cudnn._dot_product_attention_bwd_p, partial(lowering, backward), "cpu"
        )
        yield
    _jax.cudnn_runs.cache_clear()
