"""Peephole rewrites of operations that XLA would give buffers of their own: two gradients that it
computes by scattering, and an uninitialised array. The values stay the same."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .. import _jax
from .numerics import plus_zero, widened

_REWRITTEN = frozenset({"empty", "scatter-add", "select_and_scatter_add"})
_LARGEST_WINDOW = 27

_Sizes = tuple[int, ...]
_Padding = tuple[tuple[int, int], ...]


def leaner_equivalent(equation: core.JaxprEqn, onto_zeros: bool) -> Callable[..., Any] | None:
    """A function of the equation's operands to use in its place, or None. `onto_zeros` says that
    the first operand is all zeros."""
    name, parameters = equation.primitive.name, equation.params
    if name not in _REWRITTEN or _has_typed_sharding(equation):
        return None
    if name == "empty":
        # On a GPU it holds whatever its buffer held, and so would differ when it is recomputed.
        return partial(jnp.zeros, parameters["shape"], parameters["dtype"])
    if name == "scatter-add" and onto_zeros and _sets_one_in_each_row(equation):
        (axis,) = parameters["dimension_numbers"].scatter_dims_to_operand_dims
        return partial(_by_comparison, axis=axis)
    if name == "select_and_scatter_add" and _is_small_max_pooling(equation):
        window = {name: tuple(parameters[name]) for name in ("window_dimensions", "window_strides")}
        window["padding"] = tuple(map(tuple, parameters["padding"]))
        return lambda gradient, x: max_pool_spread(
            gradient, max_pool_choice(x, **window), shape=x.shape, **window
        )
    return None


def _has_typed_sharding(equation: Any) -> bool:
    """Whether its types carry explicit shardings, which a rewrite's constants would lack."""
    return any(any(var.aval.sharding.spec) for var in (*equation.invars, *equation.outvars))


def _sets_one_in_each_row(equation: Any) -> bool:
    """Whether it scatters one element into each row, as the gradient of a cross-entropy with
    integer labels does."""
    target, indices, updates = (var.aval for var in equation.invars)
    numbers = equation.params["dimension_numbers"]
    if len(numbers.scatter_dims_to_operand_dims) != 1:
        return False
    (axis,) = numbers.scatter_dims_to_operand_dims
    rows = tuple(other for other in range(target.ndim) if other != axis)
    return (
        tuple(numbers.operand_batching_dims) == rows
        and list(numbers.scatter_indices_batching_dims)
        == sorted(numbers.scatter_indices_batching_dims)
        and indices.size == updates.size == math.prod(target.shape[row] for row in rows)
        and target.shape[axis] <= np.iinfo(indices.dtype).max
        and equation.params["mode"] != lax.GatherScatterMode.CLIP
    )


def _by_comparison(zeros: jax.Array, indices: jax.Array, updates: jax.Array, axis: int) -> Any:
    """The same scatter as elementwise work, which fuses with the rest of the loss's gradient."""
    rows = [other for other in range(zeros.ndim) if other != axis]

    def along_rows(array: jax.Array) -> jax.Array:
        array = lax.reshape(array, [zeros.shape[row] for row in rows])
        return lax.broadcast_in_dim(array, zeros.shape, rows)

    places = lax.broadcasted_iota(indices.dtype, zeros.shape, axis)
    return lax.select(lax.eq(places, along_rows(indices)), along_rows(plus_zero(updates)), zeros)


def _is_small_max_pooling(equation: Any) -> bool:
    gradient, parameters = equation.invars[0].aval, equation.params
    return (
        parameters["select_prim"].name == "ge"
        and jnp.issubdtype(gradient.dtype, jnp.floating)
        and gradient.size > 0
        and math.prod(parameters["window_dimensions"]) <= _LARGEST_WINDOW
        and math.prod(parameters["window_strides"]) <= _LARGEST_WINDOW
    )


def _offsets(sizes: Sequence[int]) -> list[_Sizes]:
    return list(itertools.product(*map(range, sizes)))


@_jax.as_primitive
def max_pool_choice(
    x: jax.Array, *, window_dimensions: _Sizes, window_strides: _Sizes, padding: _Padding
) -> jax.Array:
    """For each window, the flat index of its first largest element."""
    window, strides = window_dimensions, window_strides
    # Some 8-bit floats have no infinity.
    x = widened(x) if x.dtype.itemsize == 1 else x
    x = lax.pad(x, np.array(-np.inf, x.dtype), [(low, high, 0) for low, high in padding])
    pooled = tuple((np.subtract(x.shape, window) // strides + 1).tolist())
    spans = (np.array(pooled) - 1) * strides + 1
    best, *others = (lax.slice(x, at, (spans + at).tolist(), strides) for at in _offsets(window))
    choice = jnp.zeros(pooled, np.uint8)
    for number, other in enumerate(others, 1):
        stays = best >= other
        best, choice = jnp.where(stays, best, other), jnp.where(stays, choice, np.uint8(number))
    return choice


@_jax.as_primitive
def max_pool_spread(
    gradient: jax.Array,
    choice: jax.Array,
    *,
    shape: _Sizes,
    window_dimensions: _Sizes,
    window_strides: _Sizes,
    padding: _Padding,
) -> jax.Array:
    """The gradient of max pooling, in which each element gathers from the windows that cover it.

    An axis is taken as tiles of one stride. The window that starts in a tile also reaches into the
    tiles after it, so there is one term for each tile that a window spans.
    """
    gradient = plus_zero(gradient)
    window, strides, lows = window_dimensions, window_strides, [low for low, _ in padding]
    tiles = [-(-(size + low) // step) for size, low, step in zip(shape, lows, strides, strict=True)]
    tiled = [size for pair in zip(tiles, strides, strict=True) for size in pair]

    def term(shift: _Sizes) -> jax.Array:
        def from_its_window(array: jax.Array) -> jax.Array:
            edges = [(r, t - p - r, 0) for r, t, p in zip(shift, tiles, array.shape, strict=True)]
            array = lax.pad(array, np.zeros((), array.dtype), edges)
            return lax.broadcast_in_dim(array, tiled, range(0, len(tiled), 2))

        # An element's number in that window, or -1 if it lies outside.
        numbers = np.full(strides, -1, np.int8)
        for inside in _offsets(strides):
            at = np.multiply(shift, strides) + inside
            if (at < window).all():
                numbers[inside] = np.ravel_multi_index(tuple(at), window)
        own_numbers = lax.broadcast_in_dim(numbers.view(np.uint8), tiled, range(1, len(tiled), 2))
        return jnp.where(from_its_window(choice) == own_numbers, from_its_window(gradient), 0)

    shifts = _offsets([-(-size // step) for size, step in zip(window, strides, strict=True)])
    spread = reduce(lax.add, map(widened, map(term, shifts))).astype(gradient.dtype)
    spread = spread.reshape(np.multiply(tiles, strides))
    return lax.slice(spread, lows, np.add(lows, shape).tolist())
