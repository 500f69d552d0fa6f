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

_Progress = tuple[jax.Array, jax.Array, jax.Array]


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
    """The indices of the best `most` boxes that remain, and which of those places are filled.

    Only the best `candidates` take part, and none whose score is minus infinity. A box is dropped
    if a better one of its group remains, and overlaps it by more than the threshold.
    """
    scores, order = lax.top_k(scores, min(candidates or len(scores), len(scores)))
    present, block = jnp.sum(scores > -jnp.inf, dtype=jnp.int32), min(block, len(order))
    order = jnp.pad(order, (0, -len(order) % block))

    def clash(these: jax.Array, those: jax.Array) -> jax.Array:
        close = box_ops.overlaps(boxes[these], boxes[those]) > threshold
        return close if groups is None else close & (groups[these][:, None] == groups[those][None])

    def has_more(progress: _Progress) -> jax.Array:
        start, count, _ = progress
        return (start < present) & (count < most)

    def take_block(progress: _Progress) -> _Progress:
        start, count, kept = progress
        own = lax.dynamic_slice_in_dim(order, start, block)
        beaten = jnp.any(clash(own, kept) & (jnp.arange(most) < count)[None], 1)
        stays = _settle(
            jnp.tril(clash(own, own), -1), (start + jnp.arange(block) < present) & ~beaten
        )
        places = jnp.where(stays, count + jnp.cumsum(stays, dtype=jnp.int32) - 1, most)
        kept = kept.at[places].set(own, mode="drop")
        return start + block, count + stays.sum(dtype=jnp.int32), kept

    nothing = jnp.int32(0), jnp.int32(0), jnp.zeros(most, jnp.int32)
    _, count, kept = lax.while_loop(has_more, take_block, nothing)
    return kept, jnp.arange(most) < count


def _settle(yields_to: jax.Array, alive: jax.Array) -> jax.Array:
    """Which boxes stay, if each that is alive does unless it yields to one that stays.

    A box yields only to earlier ones, so there is one answer. Each round gets at least one more box
    right for good, and it takes as many as the longest chain of boxes that yield to each other.
    """

    def rounds(guesses: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        before, stays = guesses
        for _ in range(_ROUNDS_AT_ONCE):
            before, stays = stays, alive & ~jnp.any(yields_to & stays[None], 1)
        return before, stays

    return lax.while_loop(lambda last: jnp.any(last[0] != last[1]), rounds, (~alive, alive))[1]
