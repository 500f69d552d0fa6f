"""Greedy non-maximum suppression, exact and with static shapes.

Boxes are taken a block at a time, best first. A block is checked against all that are kept so far
in one operation, and then against itself. The loop ends as soon as enough are kept.
"""

import jax
import jax.numpy as jnp
from jax import lax

from . import box_ops

_BLOCK = 1024
# A GPU waits for the host at each test of a loop's condition, which takes longer than a round.
_ROUNDS_AT_ONCE = 4

_Carry = tuple[jax.Array, jax.Array, jax.Array]
"""The next block's start, how many boxes are kept so far, and their indices."""


def suppress(
    boxes: jax.Array,
    scores: jax.Array,
    threshold: float,
    *,
    most: int,
    candidates: int | None = None,
    groups: jax.Array | None = None,
    block: int = _BLOCK,
) -> tuple[jax.Array, jax.Array]:
    """The indices of the best `most` boxes that remain, and a mask that is False for padding.

    Only the best `candidates` take part, and none whose score is minus infinity. A box is dropped
    if a better one of its group remains, and overlaps it by more than the threshold.
    """
    scores, order = lax.top_k(scores, min(candidates or len(scores), len(scores)))
    present, block = jnp.sum(scores > -jnp.inf, dtype=jnp.int32), min(block, len(order))
    order = jnp.pad(order, (0, -len(order) % block))

    def overlap_too_much(these: jax.Array, those: jax.Array) -> jax.Array:
        close = box_ops.iou(boxes[these], boxes[those]) > threshold
        return close if groups is None else close & (groups[these][:, None] == groups[those][None])

    def has_more(carry: _Carry) -> jax.Array:
        start, count, _ = carry
        return (start < present) & (count < most)

    def take_block(carry: _Carry) -> _Carry:
        start, count, kept = carry
        indices = lax.dynamic_slice_in_dim(order, start, block)
        suppressed = jnp.any(overlap_too_much(indices, kept) & (jnp.arange(most) < count)[None], 1)
        stays = _suppress_in_block(
            jnp.tril(overlap_too_much(indices, indices), -1),
            (start + jnp.arange(block) < present) & ~suppressed,
        )
        places = jnp.where(stays, count + jnp.cumsum(stays, dtype=jnp.int32) - 1, most)
        kept = kept.at[places].set(indices, mode="drop")
        return start + block, count + stays.sum(dtype=jnp.int32), kept

    initial = jnp.int32(0), jnp.int32(0), jnp.zeros(most, jnp.int32)
    _, count, kept = lax.while_loop(has_more, take_block, initial)
    return kept, jnp.arange(most) < count


def _suppress_in_block(suppressed_by: jax.Array, alive: jax.Array) -> jax.Array:
    """Which boxes stay, by fixed-point iteration.

    A box stays if it is alive and no box that stays suppresses it. Only earlier boxes can, so there
    is one answer. Each round settles at least one more box, and it takes as many rounds as the
    longest chain of boxes that suppress each other.
    """

    def rounds(guesses: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        before, stays = guesses
        for _ in range(_ROUNDS_AT_ONCE):
            before, stays = stays, alive & ~jnp.any(suppressed_by & stays[None], 1)
        return before, stays

    def has_changed(guesses: tuple[jax.Array, jax.Array]) -> jax.Array:
        before, stays = guesses
        return jnp.any(before != stays)

    return lax.while_loop(has_changed, rounds, (~alive, alive))[1]
