"""The tiling rules of linear algebra, FFTs and ragged products."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .accumulators import unrounded
from .rule import Call, TilingRule

CORE_RANKS = {
    **dict.fromkeys(("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "qr"), 2),
    **dict.fromkeys(("householder_product", "schur", "svd", "symmetric_product", "tridiagonal"), 2),
    "lu_pivots_to_permutation": 1,
}
"""How many trailing axes of the first operand make up one problem."""


def leading_axes(core_rank: int, call: Call) -> Iterator[TilingRule]:
    """Tiles a batch of independent problems, whose axes all operands and outputs start with."""
    for axis, length in enumerate(call.operands[0].shape[: call.operands[0].ndim - core_rank]):
        axes = (axis,) * len(call.operands), (axis,) * len(call.outputs)
        yield TilingRule(length, *axes, call.unchanged)


def fft(call: Call) -> Iterator[TilingRule]:
    return leading_axes(len(call.parameters["fft_lengths"]), call)


def applied_to_vectors(side: str, call: Call) -> Iterator[TilingRule]:
    """Tiles a matrix or its inverse times the last operand. `side` names the parameter that says
    whether it is applied from the left."""
    yield from leading_axes(2, call)
    yield _each_vector(call, len(call.shape) - (1 if call.parameters[side] else 2))


def tridiagonal_solve(call: Call) -> Iterator[TilingRule]:
    yield from leading_axes(1, call)
    yield _each_vector(call, len(call.shape) - 1)


def _each_vector(call: Call, axis: int) -> TilingRule:
    matrix = (None,) * (len(call.operands) - 1)
    return TilingRule(call.shape[axis], (*matrix, axis), (axis,), call.unchanged)


def ragged_product(call: Call) -> Iterator[TilingRule]:
    """Along the ragged axis, a tile gets the part of each group that lies in it."""
    numbers, (lhs, rhs, sizes) = call.parameters["ragged_dot_dimension_numbers"], call.operands
    summed, batched = numbers.dot_dimension_numbers
    (ragged,), groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    if call.parameters["group_offset"] is not None or ragged in batched[0]:
        return
    left = [axis for axis in range(lhs.ndim) if axis not in (*summed[0], *batched[0])]
    right = [axis for axis in range(rhs.ndim) if axis not in (*summed[1], *batched[1], *groups)]
    # Group sizes with more axes have one for each of the left operand's before the ragged one.
    before = [*batched[0], *(summed[0] if ragged in summed[0] else left)]
    in_sizes = {axis: n for n, axis in enumerate(before[: sizes.ndim - 1])}

    def rule(pair: tuple[int | None, int | None], length: int, output: int | None) -> TilingRule:
        apply = call.bind if output is not None else partial(unrounded, call)

        def run(length: int, start: jax.Array, x: Any, y: Any, sizes: Any) -> Any:
            return apply(x, y, _within(sizes, start, length) if pair[0] == ragged else sizes)

        operands, fold = (*pair, in_sizes.get(pair[0])), lax.add if output is None else None  # type: ignore[arg-type]
        return TilingRule(length, operands, (output,), run, None, fold, pair[0] == ragged)

    sources = [*zip(*batched, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    for axis, pair in enumerate(sources, ragged in summed[0]):
        yield rule(pair, call.shape[axis], axis)
    for pair in zip(*summed, strict=True) if call.outputs[0].dtype != np.bool else ():
        yield rule(pair, lhs.shape[pair[0]], None)


def _within(sizes: jax.Array, start: jax.Array, length: int) -> jax.Array:
    ends, first = jnp.cumsum(sizes, -1, dtype=np.int32), start.astype(np.int32)
    starts = ends - sizes.astype(np.int32)
    return (jnp.clip(ends - first, 0, length) - jnp.clip(starts - first, 0, length)).astype(
        sizes.dtype
    )
