"""The tiling rules of operations that read or write by index."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .rule import Call, Tile, TilingRule, with_item

_MODES = lax.GatherScatterMode
_UNORDERED = {"indices_are_sorted": False, "unique_indices": False}


def static_slice(call: Call) -> Iterator[TilingRule]:
    starts, limits = call.parameters["start_indices"], call.parameters["limit_indices"]
    strides = call.parameters["strides"] or (1,) * len(starts)

    def halo(axis: int, span: range) -> Tile:
        first, last = (starts[axis] + span[end] * strides[axis] for end in (0, -1))
        return Tile((range(first, last + 1),), None)

    def run(axis: int, static: None, _: Any, x: jax.Array) -> jax.Array:
        stops = with_item(limits, axis, x.shape[axis])
        return call.bind(x, start_indices=with_item(starts, axis, 0), limit_indices=stops)

    for axis, length in enumerate(call.shape):
        yield TilingRule(length, (axis,), (axis,), partial(run, axis), partial(halo, axis))


def dynamic_slice(call: Call) -> Iterator[TilingRule]:
    """Tiles an axis that is taken in full, or from a constant start, as in an unrolled scan or an
    earlier tiling."""
    shape = call.operands[0].shape

    def halo(offset: int, span: range) -> Tile:
        return Tile((range(span.start + offset, span.stop + offset),) * (1 + len(shape)), len(span))

    for axis, length in enumerate(call.shape):
        start = 0 if length == shape[axis] else call.known[1 + axis]
        if start is not None:
            offset = min(max(0, start), shape[axis] - length)
            # A start is clamped, so it is 0 along an axis that is taken in full.
            run = call.resizing("slice_sizes", axis)
            yield TilingRule(
                length, (axis, *(None,) * len(shape)), (axis,), run, partial(halo, offset)
            )


def dynamic_update_slice(call: Call) -> Iterator[TilingRule]:
    for axis, length in enumerate(call.shape):
        if length == call.operands[1].shape[axis]:
            yield TilingRule(
                length, (axis, axis, *(None,) * len(call.shape)), (axis,), call.unchanged
            )


def gather(call: Call) -> Iterator[TilingRule]:
    (table, indices), numbers = call.operands, call.parameters["dimension_numbers"]
    batched = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    rows = [axis for axis in range(len(call.shape)) if axis not in numbers.offset_dims]
    windows = [axis for axis in range(table.ndim) if axis not in dropped]

    def found_in_tile(
        source: int, length: int, start: jax.Array, tile: jax.Array, at: jax.Array
    ) -> Any:
        """Each index belongs to one tile, and one that is out of range to the nearest."""
        place, mode = numbers.start_index_map.index(source), call.parameters["mode"]
        start = start.astype(at.dtype)
        nearest = jnp.clip(at[..., place], 0, table.shape[source] - 1)
        is_own = (nearest >= start) & (nearest - start < length)
        mode = _MODES.CLIP if mode == _MODES.PROMISE_IN_BOUNDS else mode
        found = call.bind(tile, _moved(at, place, start), mode=mode, **_UNORDERED)
        return found, is_own

    def taken(total: jax.Array, found: jax.Array, is_own: jax.Array) -> jax.Array:
        """Selects, since adding zeros would lose the sign of a zero."""
        return lax.select(lax.broadcast_in_dim(is_own, call.shape, rows), found, total)

    for source, axis in enumerate(rows):
        yield TilingRule(call.shape[axis], (batched.get(source), source), (axis,), call.unchanged)
    for source, axis in zip(windows, numbers.offset_dims, strict=True):
        if call.shape[axis] == table.shape[source] and source not in numbers.start_index_map:
            yield TilingRule(
                call.shape[axis], (source, None), (axis,), call.resizing("slice_sizes", source)
            )
    for source in numbers.start_index_map:
        if call.parameters["slice_sizes"][source] == 1 and _can_count(indices, table.shape[source]):
            run = partial(found_in_tile, source)
            yield TilingRule(
                table.shape[source], (source, None), (None,), run, fold=taken, reads_start=True
            )


def scatter(call: Call) -> Iterator[TilingRule]:
    (target, indices, updates), numbers = call.operands, call.parameters["dimension_numbers"]
    batched = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    indexed = numbers.scatter_dims_to_operand_dims
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    rows = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    windows = [axis for axis in range(target.ndim) if axis not in dropped]

    sources = dict(zip(windows, numbers.update_window_dims, strict=True))
    spans = {axis: updates.shape[source] for axis, source in sources.items()}

    def own_rows(axis: int, length: int, start: jax.Array, *operands: jax.Array) -> jax.Array:
        """The updates of the other tiles fall out of range, and are dropped."""
        tile, at, values = operands
        if call.parameters["mode"] == _MODES.CLIP:
            lasts = [target.shape[each] - spans.get(each, 1) for each in indexed]
            at = jnp.clip(at, 0, lax.broadcast(np.array(lasts, at.dtype), at.shape[:-1]))
        at = _moved(at, indexed.index(axis), start.astype(at.dtype))
        return call.bind(tile, at, values, mode=_MODES.FILL_OR_DROP, **_UNORDERED)

    # XLA itself adds each update into the target in the target's type, so that is the total's too.
    for source, row in enumerate(rows):
        axis = batched.get(source)
        yield TilingRule(updates.shape[row], (axis, source, row), (axis,), call.unchanged)
    for axis, source in sources.items():
        if spans[axis] == target.shape[axis] and axis not in indexed:
            yield TilingRule(target.shape[axis], (axis, None, source), (axis,), call.unchanged)
    for axis in indexed:
        if axis in numbers.inserted_window_dims and _can_count(indices, max(target.shape)):
            run = partial(own_rows, axis)
            yield TilingRule(target.shape[axis], (axis, None, None), (axis,), run, reads_start=True)


def _can_count(indices: Any, size: int) -> bool:
    """Whether the index type is wide enough that subtracting a tile's start can't wrap an index
    from outside the tile into it."""
    return size <= np.iinfo(indices.dtype).max // 2


def _moved(indices: jax.Array, place: int, start: jax.Array) -> jax.Array:
    places = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1)
    return jnp.where(places == place, indices - start, indices)
