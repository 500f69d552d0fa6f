"""Draws any part of an array of random bits, with the bits that the whole would have there.

Threefry hashes a counter, so an element's bits follow from the key and the element's number. JAX
lays the counters out in one of two ways, by the setting `jax_threefry_partitionable`.
"""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from ... import _jax
from .rule import Call, TilingRule, with_item

_WORD_BITS = 32

FOR_EACH_KEY = (
    *("random_clone", "random_fold_in", "random_gamma", "random_poisson", "random_seed"),
    *("random_split", "random_unwrap", "random_wrap", "raw_bits"),
)


def random_bits(call: Call) -> Iterator[TilingRule]:
    def run(axis: int, length: int, start: jax.Array, key: jax.Array) -> jax.Array:
        return draw_at(call, axis, lax.iota(np.uint32, length) + start, key)

    (keys,) = call.operands
    if not is_elementwise_generator(keys.dtype):
        return
    for axis, length in enumerate(call.shape):
        if axis < keys.ndim:
            yield TilingRule(length, (axis,), (axis,) * len(call.outputs), call.unchanged)
        elif _has_known_counters(call):
            yield TilingRule(length, (None,), (axis,), partial(run, axis), reads_start=True)


def each_key(call: Call) -> Iterator[TilingRule]:
    """Tiles the axes of an array of keys, which all operands and outputs start with."""
    avals = [*call.operands, *call.outputs]
    keys = [aval for aval in avals if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)]
    if not keys or not is_elementwise_generator(keys[0].dtype):
        return
    rank = (
        max(aval.ndim for aval in call.operands) if call.name == "random_fold_in" else keys[0].ndim
    )
    for axis, length in enumerate(call.shape[:rank]):
        reads = tuple(
            axis if x.shape[axis : axis + 1] == (length,) else None for x in call.operands
        )
        yield TilingRule(length, reads, (axis,) * len(call.outputs), call.unchanged)


def is_elementwise_generator(key_type: np.dtype[np.generic]) -> bool:
    """False for `rbg`: given an array of such keys, JAX draws all of the bits from the first."""
    return "rbg" not in key_type.name


def _has_known_counters(call: Call) -> bool:
    (key,) = call.operands
    return (
        not key.shape
        and key.dtype.name == "key<fry>"
        and len(call.outputs) == 1
        and call.parameters.get("order") is None
        and math.prod(call.shape) * max(1, call.parameters["bit_width"] // _WORD_BITS) < 2**32 - 1
    )


def draw_at(call: Call, axis: int, places: jax.Array, key: jax.Array) -> jax.Array:
    """The part of a draw that lies at these places along one axis."""
    shape = with_item(call.shape, axis, len(places))
    numbers = jnp.zeros(shape, np.uint32)
    for each, size in enumerate(call.shape):
        if each == axis:
            along = lax.broadcast_in_dim(places, shape, (axis,))
        else:
            along = lax.broadcasted_iota(np.uint32, shape, each)
        numbers = numbers * np.uint32(size) + along
    dtype = call.outputs[0].dtype
    if _jax.is_partitionable(call.equation):
        return _one_counter_each(key, numbers, dtype)
    return _packed_into_words(key, numbers, dtype, math.prod(call.shape))


@partial(jax.jit, static_argnums=2)
def _one_counter_each(key: jax.Array, numbers: jax.Array, dtype: np.dtype[np.generic]) -> jax.Array:
    high, low = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(numbers), numbers)
    return _as_64_bits(high, low) if dtype.itemsize == 8 else (high ^ low).astype(dtype)


@partial(jax.jit, static_argnums=(2, 3))
def _packed_into_words(
    key: jax.Array, numbers: jax.Array, dtype: np.dtype[np.generic], size: int
) -> jax.Array:
    """Each hash takes a word's number from each half of the array, and gives both words."""
    hashed = partial(threefry2x32_p.bind, *jax.random.key_data(key))
    if dtype.itemsize == 8:
        return _as_64_bits(*hashed(numbers, numbers + np.uint32(size)))
    bits = 8 * dtype.itemsize
    in_word = _WORD_BITS // bits
    word_count = -(-size // in_word)
    half = np.uint32(-(-word_count // 2))
    words = numbers // np.uint32(in_word)
    # An odd count is made even with a zero.
    partners = (words % half + half) % np.uint32(word_count)
    first, second = hashed(words % half, partners)
    shifts = numbers % np.uint32(in_word) * np.uint32(bits)
    return (jnp.where(words < half, first, second) >> shifts).astype(dtype)


def _as_64_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    return high.astype(np.uint64) << np.uint64(_WORD_BITS) | low.astype(np.uint64)
