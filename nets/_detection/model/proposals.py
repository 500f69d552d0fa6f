"""Anchors, and the regions that are proposed from them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import box_ops
from .nms import suppress

STRIDE = 16
_SIZES, _RATIOS = (32, 64, 128, 256, 512), (0.5, 1, 2)
ANCHORS_IN_CELL = len(_SIZES) * len(_RATIOS)
_LEAST_SIDE = 16
_NMS_THRESHOLD = 0.7


class Quota(NamedTuple):
    """How many proposals are kept before non-maximum suppression, and after it."""

    before: int
    after: int


TRAINING, TESTING = Quota(12_000, 2_000), Quota(6_000, 300)


def make_anchors(rows: int, columns: int, origin: float) -> jax.Array:
    """The anchor boxes around each feature's centre, row by row. The first centre is `origin`."""
    halves = [np.sqrt([1 / ratio, ratio]) * size / 2 for size in _SIZES for ratio in _RATIOS]
    around = np.concatenate([np.negative(halves), halves], 1, dtype=np.float32)
    x, y = jnp.meshgrid(
        *(origin + STRIDE * jnp.arange(n, dtype=jnp.float32) for n in (columns, rows))
    )
    return (jnp.stack([x, y, x, y], -1).reshape(-1, 1, 4) + around[None]).reshape(-1, 4)


def on_image(anchors: jax.Array, extent: jax.Array) -> jax.Array:
    """Which anchors have their centre on the image, and not on its padding."""
    return jnp.all(box_ops.centres(anchors) < extent[None], 1)


def propose(
    anchors: jax.Array, logits: jax.Array, offsets: jax.Array, extent: jax.Array, quota: Quota
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The proposed regions, a mask that is False for padding, and their anchors' indices."""
    boxes = box_ops.clip(box_ops.decode(offsets, anchors), extent)
    usable = on_image(anchors, extent) & jnp.all(box_ops.sides(boxes) >= _LEAST_SIDE, 1)
    kept, valid = suppress(
        boxes,
        jnp.where(usable, logits, -jnp.inf),
        _NMS_THRESHOLD,
        most=min(quota.after, len(anchors)),
        candidates=quota.before,
    )
    return boxes[kept], valid, kept
