"""The accumulator types and signed zeros of XLA's sums, for code that replaces such a sum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def accumulator_for(dtype: Any) -> Any:
    """The type to sum in. Integers keep theirs, since they wrap to one total in any order."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def widened(x: Any) -> Any:
    dtype = jax.typeof(x).dtype
    wide = accumulator_for(dtype)
    return x if wide == dtype else lax.convert_element_type(x, wide)


def plus_zero(x: Any) -> Any:
    """`0 + x`, which turns -0 into 0 as a sum does. XLA would optimise a real addition away."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(plus_zero(x.real), plus_zero(x.imag))
    zeros = jnp.zeros_like(x)
    return lax.select(x == zeros, zeros, x) if jnp.issubdtype(x.dtype, jnp.floating) else x
