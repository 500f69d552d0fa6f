"""RoI alignment (He et al., arXiv 1703.06870), as two matrix products.

Bilinear sampling and the mean over a bin both work on rows and columns separately. So nothing is
gathered, and the gradient scatters nothing: it is two more products, and is deterministic.
"""

import jax
import jax.numpy as jnp

_SAMPLES = 2
"""How many points are sampled in a bin, along each axis."""


def align(features: jax.Array, regions: jax.Array, bins: int) -> jax.Array:
    """From `(H, W, C)` to `(regions, bins, bins, C)`.

    Regions are in the features' coordinates, in which feature `i` lies at `i`. A sample beyond the
    edge takes the edge's value.
    """
    height, width, _ = features.shape
    rows = _weights(regions[:, 1], regions[:, 3], bins, height).astype(features.dtype)
    columns = _weights(regions[:, 0], regions[:, 2], bins, width).astype(features.dtype)
    # The longer axis goes first, which makes the intermediate array smaller.
    if height >= width:
        return _resample(features, rows, columns)
    return _resample(features.swapaxes(0, 1), columns, rows).swapaxes(1, 2)


def _resample(features: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    strips = jnp.tensordot(rows, features, 1)
    # With a copy of the columns' weights for each strip, the strips need no transposing.
    return jnp.repeat(columns[:, None], rows.shape[1], 1) @ strips


def _weights(starts: jax.Array, ends: jax.Array, bins: int, length: int) -> jax.Array:
    """The interpolation weights along one axis, with the shape `(regions, bins, length)`."""
    shares = (jnp.arange(bins * _SAMPLES, dtype=jnp.float32) + 0.5) / (bins * _SAMPLES)
    places = jnp.clip(starts[:, None] + (ends - starts)[:, None] * shares[None], 0, length - 1)
    distances = jnp.abs(places[:, :, None] - jnp.arange(length, dtype=jnp.float32)[None, None])
    return jnp.maximum(1 - distances, 0).reshape(-1, bins, _SAMPLES, length).mean(2)
