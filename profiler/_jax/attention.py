"""cuDNN's fused attention, as the two primitives that JAX's own gradient rule binds.

Queries, keys and values have the axes batch, position, head and feature. A bias has batch, head,
query and key, of which the first two may be 1.
"""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from .devices import sharding_on

_LAYOUT = cudnn.AttentionLayout.BTNH.value
_LEAST_CUDNN, _LEAST_CUDNN_FOR_WIDE_HEADS = 9_01_00, 9_10_00
_LEAST_LENGTH, _MOST_FEATURES, _WIDE_HEAD = 16, 128, 256
_MOST_BLOCKS = 65_535
"""The limit of a CUDA grid's second and third axes. A larger kernel compiles, but fails to
launch."""
_HAS_SCORE_MOD = "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters
"""JAX 0.12 added this parameter."""


class AttentionKernel(NamedTuple):
    dtype: Any
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    bias_shape: tuple[int, ...] | None
    is_causal: bool
    scale: float
    has_gradient: bool

    def forward(self, query: Any, key: Any, value: Any, bias: Any = None) -> Sequence[Any]:
        """The output, and for a gradient the logarithm of each row's sum."""
        return cudnn._dot_product_attention_fwd_p_wrapper.bind(
            *self._operands(query, key, value, bias),
            **self._parameters(),
            is_training=self.has_gradient,
        )

    def backward(
        self, query: Any, key: Any, value: Any, bias: Any, forward: Sequence[Any], cotangent: Any
    ) -> Sequence[Any]:
        """The gradients of query, key and value. `forward` is what that method returned."""
        output, statistic = forward
        operands = *self._operands(query, key, value, bias), statistic, output, cotangent
        return cudnn._dot_product_attention_bwd_p_wrapper.bind(*operands, **self._parameters())

    @property
    def masking_bias(self) -> Any:
        """A bias that masks a key. cuDNN would make NaN of the type's least number."""
        return cudnn.get_large_negative_number(self.dtype)

    def _operands(self, query: Any, key: Any, value: Any, bias: Any) -> list[Any]:
        # Two each of lengths, offsets and page tables.
        unused = jnp.zeros(0, self.dtype)
        return [query, key, value, unused if bias is None else bias, *[unused] * 6]

    def _parameters(self) -> dict[str, Any]:
        has_bias, has_bias_gradient = self.bias_shape is not None, False
        return {
            "scale": self.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (has_bias, has_bias_gradient),
            "mask_type": cudnn.MaskType.CAUSAL if self.is_causal else cudnn.MaskType.NO_MASK,
            "layout": _LAYOUT,
            "sliding_window_length": None,
            **({"score_mod": None} if _HAS_SCORE_MOD else {}),
        }


@cache
def cudnn_runs(device: jax.Device, kernel: AttentionKernel) -> bool:
    return _is_within_limits(kernel) and _passes_jaxs_checks(kernel) and _compiles(device, kernel)


def _is_within_limits(kernel: AttentionKernel) -> bool:
    (batch, queries, heads, _), keys = kernel.query_shape, kernel.key_shape[1]
    if min(queries, keys) < _LEAST_LENGTH or max(batch, heads) > _MOST_BLOCKS:
        return False
    shapes = kernel.query_shape, kernel.key_shape, kernel.bias_shape or ()
    if max(np.prod(shape) for shape in shapes) > np.iinfo(np.int32).max:
        return False
    if not kernel.bias_shape:
        return True
    # With a bias and half a last block of keys, low scores make the queries' gradient NaN:
    # https://github.com/pytorch/pytorch/issues/196678
    return queries % 8 == keys % 8 == 0 and not (kernel.has_gradient and keys % 128 == 64)


def _passes_jaxs_checks(kernel: AttentionKernel) -> bool:
    shapes, features = (kernel.query_shape, kernel.key_shape), kernel.query_shape[-1]
    query, key = (jax.ShapeDtypeStruct(shape, kernel.dtype) for shape in shapes)
    try:
        if not cudnn.check_compute_capability("8.0"):
            return False
        version, has_bias = cudnn.check_cudnn_version(), kernel.bias_shape is not None
        cudnn.check_is_flash_attention(
            query, key, key, _LAYOUT, version, has_bias, kernel.has_gradient
        )
    except RuntimeError:  # NotImplementedError is one.
        return False
    if features <= _MOST_FEATURES:
        return version >= _LEAST_CUDNN
    # JAX lets through more than cuDNN has gradients for.
    is_hopper = cudnn.is_cuda_compute_capability_equal("9.0")
    return features == _WIDE_HEAD and is_hopper and version >= _LEAST_CUDNN_FOR_WIDE_HEADS


def _compiles(device: jax.Device, kernel: AttentionKernel) -> bool:
    """Only cuDNN knows all that it refuses, and XLA asks it as it compiles."""

    def run(query: Any, key: Any, value: Any, bias: Any) -> Sequence[Any]:
        made = kernel.forward(query, key, value, bias)
        if kernel.has_gradient:
            return kernel.backward(query, key, value, bias, made, made[0])
        return made

    place = sharding_on(device)
    shapes = kernel.query_shape, kernel.key_shape, kernel.key_shape, kernel.bias_shape
    avals = [
        shape and jax.ShapeDtypeStruct(shape, kernel.dtype, sharding=place) for shape in shapes
    ]
    try:
        # The autotuner would take memory to try out kernels that are never run.
        jax.jit(run, compiler_options={"xla_gpu_autotune_level": 0}).lower(*avals).compile()
    except (jax.errors.JaxRuntimeError, TypeError):  # A later JAX may want other parameters.
        return False
    return True
