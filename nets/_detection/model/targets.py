"""Samples the anchors and the regions that a step learns from, and gives each its target.

Each candidate comes with a random lot, and the highest lots are drawn.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from . import box_ops

NOTHING, DIFFICULT = 0, -1
"""Labels. Those of the classes start at 1."""

ANCHORS, REGIONS = 256, 128
_MOST_POSITIVE_ANCHORS, _MOST_POSITIVE_REGIONS = ANCHORS // 2, REGIONS // 4
_POSITIVE_ANCHOR, _NEGATIVE_ANCHOR, _POSITIVE_REGION = 0.7, 0.3, 0.5
# Overlaps that are equal on paper differ by their rounding.
_TIE = 1 - 1e-5


class Objects(NamedTuple):
    """Those of an image, filled up with `NOTHING`."""

    boxes: jax.Array
    labels: jax.Array


class Sample(NamedTuple):
    indices: jax.Array
    counts: jax.Array
    """False in the places that are left over, where there are too few candidates."""
    labels: jax.Array
    """`NOTHING` for the background."""
    offsets: jax.Array
    """To the object's box, where there is a label."""


def sample_anchors(
    anchors: jax.Array, usable: jax.Array, lots: jax.Array, objects: Objects
) -> Sample:
    overlap = jnp.where(usable[:, None], box_ops.overlaps(anchors, objects.boxes), 0)
    wanted = jnp.where((objects.labels > NOTHING)[None], overlap, 0)
    # Each object gets its closest anchors, however far they are.
    closest = jnp.any((wanted > 0) & (wanted >= _TIE * wanted.max(0, keepdims=True)), 1)
    positive = closest | (wanted.max(1) >= _POSITIVE_ANCHOR)
    negative = usable & ~positive & _is_clear(overlap, objects, _NEGATIVE_ANCHOR)
    drawn = _draw(lots, positive, negative, _MOST_POSITIVE_ANCHORS, ANCHORS)
    return _with_targets(*drawn, anchors, positive, objects)


def sample_regions(
    regions: jax.Array, usable: jax.Array, lots: jax.Array, objects: Objects
) -> Sample:
    overlap = box_ops.overlaps(regions, objects.boxes)
    wanted = jnp.where((objects.labels > NOTHING)[None], overlap, 0)
    positive = usable & (wanted.max(1) >= _POSITIVE_REGION)
    negative = usable & _is_clear(overlap, objects, _POSITIVE_REGION)
    drawn = _draw(lots, positive, negative, _MOST_POSITIVE_REGIONS, REGIONS)
    return _with_targets(*drawn, regions, positive, objects)


def _is_clear(overlap: jax.Array, objects: Objects, limit: float) -> jax.Array:
    """Of difficult objects too, which are neither learnt nor taken for background."""
    return jnp.all((overlap < limit) | (objects.labels == NOTHING)[None], 1)


def _draw(
    lots: jax.Array, positive: jax.Array, negative: jax.Array, most_positive: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """Negatives make up the number. Lots are from 0 to 1."""
    _, first = lax.top_k(jnp.where(positive, lots, -1), min(most_positive, len(lots)))
    chosen = positive & jnp.zeros_like(positive).at[first].set(True, unique_indices=True)
    ranks = jnp.where(chosen, 2 + lots, jnp.where(negative, lots, -1))
    ranks, indices = lax.top_k(ranks, min(count, len(lots)))
    return indices, ranks >= 0


def _with_targets(
    indices: jax.Array, counts: jax.Array, boxes: jax.Array, positive: jax.Array, objects: Objects
) -> Sample:
    boxes, positive = boxes[indices], positive[indices] & counts
    overlap = jnp.where(
        (objects.labels > NOTHING)[None], box_ops.overlaps(boxes, objects.boxes), -1
    )
    nearest = overlap.argmax(1)
    return Sample(
        indices,
        counts,
        jnp.where(positive, objects.labels[nearest], NOTHING),
        jnp.where(positive[:, None], box_ops.encode(objects.boxes[nearest], boxes), 0),
    )
