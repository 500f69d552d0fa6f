"""Samples the anchors and the regions that a step learns from, and gives each its target.

Each candidate comes with a random priority from 0 to 1, and the highest are sampled. That is
sampling without replacement, with static shapes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from . import box_ops

NOTHING, DIFFICULT = 0, -1
"""The labels of background or padding, and of objects to ignore. The classes' start at 1."""

ANCHORS, REGIONS = 256, 128
_MOST_POSITIVE_ANCHORS, _MOST_POSITIVE_REGIONS = ANCHORS // 2, REGIONS // 4
# Thresholds of IoU with an object.
_POSITIVE_ANCHOR, _NEGATIVE_ANCHOR, _POSITIVE_REGION = 0.7, 0.3, 0.5
# Overlaps that are equal on paper differ by their rounding.
_TIE = 1 - 1e-5


class Objects(NamedTuple):
    """An image's ground truth, padded with the label `NOTHING`."""

    boxes: jax.Array
    labels: jax.Array


class Sample(NamedTuple):
    indices: jax.Array
    valid: jax.Array
    """False in the padding, if there are too few candidates."""
    labels: jax.Array
    """`NOTHING` for the background."""
    offsets: jax.Array
    """The regression targets: from each positive to its object's box."""


def sample_anchors(
    anchors: jax.Array, usable: jax.Array, priorities: jax.Array, objects: Objects
) -> Sample:
    iou = jnp.where(usable[:, None], box_ops.iou(anchors, objects.boxes), 0)
    object_iou = jnp.where((objects.labels > NOTHING)[None], iou, 0)
    # Each object gets its closest anchors, however far they are.
    closest = jnp.any((object_iou > 0) & (object_iou >= _TIE * object_iou.max(0, keepdims=True)), 1)
    positive = closest | (object_iou.max(1) >= _POSITIVE_ANCHOR)
    negative = usable & ~positive & _is_background(iou, objects, _NEGATIVE_ANCHOR)
    chosen = _choose(priorities, positive, negative, _MOST_POSITIVE_ANCHORS, ANCHORS)
    return _with_targets(*chosen, anchors, positive, objects)


def sample_regions(
    regions: jax.Array, usable: jax.Array, priorities: jax.Array, objects: Objects
) -> Sample:
    iou = box_ops.iou(regions, objects.boxes)
    object_iou = jnp.where((objects.labels > NOTHING)[None], iou, 0)
    positive = usable & (object_iou.max(1) >= _POSITIVE_REGION)
    negative = usable & _is_background(iou, objects, _POSITIVE_REGION)
    chosen = _choose(priorities, positive, negative, _MOST_POSITIVE_REGIONS, REGIONS)
    return _with_targets(*chosen, regions, positive, objects)


def _is_background(iou: jax.Array, objects: Objects, limit: float) -> jax.Array:
    """Which boxes overlap no object by `limit`. A difficult object isn't background either."""
    return jnp.all((iou < limit) | (objects.labels == NOTHING)[None], 1)


def _choose(
    priorities: jax.Array, positive: jax.Array, negative: jax.Array, most_positive: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """Up to `most_positive` positives, and negatives up to `count`: their indices and a mask."""
    _, first = lax.top_k(jnp.where(positive, priorities, -1), min(most_positive, len(priorities)))
    chosen = positive & jnp.zeros_like(positive).at[first].set(True, unique_indices=True)
    ranks = jnp.where(chosen, 2 + priorities, jnp.where(negative, priorities, -1))
    ranks, indices = lax.top_k(ranks, min(count, len(priorities)))
    return indices, ranks >= 0


def _with_targets(
    indices: jax.Array, valid: jax.Array, boxes: jax.Array, positive: jax.Array, objects: Objects
) -> Sample:
    boxes, positive = boxes[indices], positive[indices] & valid
    iou = jnp.where((objects.labels > NOTHING)[None], box_ops.iou(boxes, objects.boxes), -1)
    nearest = iou.argmax(1)
    return Sample(
        indices,
        valid,
        jnp.where(positive, objects.labels[nearest], NOTHING),
        jnp.where(positive[:, None], box_ops.encode(objects.boxes[nearest], boxes), 0),
    )
