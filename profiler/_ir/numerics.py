"""The types and the zeros of XLA's sums, for code that adds up in their place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def accumulator_for(dtype: Any) -> Any:
    """Integers wrap around to the same total in any order, so they keep their type."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def widened(x: Any) -> Any:
    dtype = jax.typeof(x).dtype
    wide = accumulator_for(dtype)
    return x if wide == dtype else lax.convert_element_type(x, wide)


def plus_zero(x: Any) -> Any:
    """What a sum that starts from zero makes of it: -0 becomes 0. XLA would drop a real `0 + x`."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(plus_zero(x.real), plus_zero(x.imag))
    zeros = jnp.zeros_like(x)
    return lax.select(x == zeros, zeros, x) if jnp.issubdtype(x.dtype, jnp.floating) else x
