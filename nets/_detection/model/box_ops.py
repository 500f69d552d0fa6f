"""Boxes, as `(left, top, right, bottom)` on their last axis. Pixel `i` spans `i` to `i + 1`."""

import math

import jax
import jax.numpy as jnp

# No box grows more than from a feature's cell to the whole image, so `exp` can't overflow.
_MOST_LOG_GROWTH = math.log(1000 / 16)
_TINY = 1e-6


def sides(boxes: jax.Array) -> jax.Array:
    """Widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: jax.Array) -> jax.Array:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def iou(these: jax.Array, those: jax.Array) -> jax.Array:
    """Intersection over union, as a matrix with a row for each of `these`. It is 0 without area."""
    left, top, right, bottom = (these[:, edge, None] for edge in range(4))
    other_left, other_top, other_right, other_bottom = (those[None, :, edge] for edge in range(4))
    width = jnp.maximum(jnp.minimum(right, other_right) - jnp.maximum(left, other_left), 0)
    height = jnp.maximum(jnp.minimum(bottom, other_bottom) - jnp.maximum(top, other_top), 0)
    area = (right - left) * (bottom - top)
    other_area = (other_right - other_left) * (other_bottom - other_top)
    areas = area + other_area
    return width * height / jnp.maximum(areas - width * height, _TINY)


def encode(boxes: jax.Array, references: jax.Array) -> jax.Array:
    """Boxes as offsets from reference boxes, by equation 2 of the Faster R-CNN paper.

    The result is finite even for boxes without area.
    """
    size, unit = jnp.maximum(sides(boxes), _TINY), jnp.maximum(sides(references), _TINY)
    return jnp.concatenate(
        [(centres(boxes) - centres(references)) / unit, jnp.log(size / unit)], -1
    )


def decode(offsets: jax.Array, references: jax.Array) -> jax.Array:
    """The inverse of `encode`."""
    middle = centres(references) + offsets[..., :2] * sides(references)
    half = sides(references) * jnp.exp(jnp.minimum(offsets[..., 2:], _MOST_LOG_GROWTH)) / 2
    return jnp.concatenate([middle - half, middle + half], -1)


def clip(boxes: jax.Array, extent: jax.Array) -> jax.Array:
    """Clips the boxes to an image whose width and height are `extent`."""
    return jnp.clip(boxes, 0, jax.lax.broadcast_to_rank(jnp.tile(extent, 2), boxes.ndim))
