"""Joins the shares of a total, over a replica's microbatches and over the replicas."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .microbatches import SAME, SUM


def initial(reduction: str, aval: jax.ShapeDtypeStruct) -> jax.Array:
    if reduction in (SUM, SAME):
        return jnp.zeros_like(aval)
    # A reduction of nothing is its identity.
    return _reduced(reduction, jnp.zeros((0, *aval.shape), aval.dtype))


def with_share(reduction: str, total: Any, share: Any) -> jax.Array:
    if reduction == SAME:
        return share
    return total + share if reduction == SUM else _reduced(reduction, jnp.stack([total, share]))


def over_replicas(reduction: str, share: jax.Array, axis_name: str) -> jax.Array:
    """`pmax` and `pmin` may drop a NaN, and the other reductions have no collective."""
    if reduction == SUM:
        return lax.psum(share, axis_name)
    return _reduced(reduction, lax.all_gather(share, axis_name))


def _reduced(reduction: str, stacked: jax.Array) -> jax.Array:
    return getattr(lax, reduction)(stacked, (0,))
