"""The tiling rules of cuDNN's attention, and of foreign calls and Pallas kernels under `vmap`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ... import _jax
from ..._ir import draws_without_key
from .rule import Call, TilingRule, scaled_spans, with_item

_BIAS, _OFFSETS_AND_PAGES, _STATISTIC = 3, slice(6, 10), 10
_HEAD_AXES = {0: 2, 1: 1}
"""The axis of the heads, by cuDNN's number for the layout: BTNH or BNTH."""


def attention(call: Call) -> Iterator[TilingRule]:
    """Tiles by batch, or by key head together with the query heads that share it."""
    operands, is_gradient = call.operands, len(call.operands) > _STATISTIC
    if draws_without_key(call.equation) or any(x.size for x in operands[_OFFSETS_AND_PAGES]):
        return
    bias, has_bias_gradient = operands[_BIAS], is_gradient and len(call.outputs) > _BIAS
    # The bias and the softmax's statistic have their heads second in any layout.
    for axis, other in ((0, 0), (_HEAD_AXES[call.parameters["layout"]], 1)):
        has_own_bias = bias.size and bias.shape[other] == operands[0].shape[axis]
        if has_bias_gradient and not has_own_bias:
            continue
        lengths = [0 if x.size and not axis else None for x in operands[4:6]]
        reads = [axis, axis, axis, other if has_own_bias else None, *lengths, *[None] * 4]
        reads += [other, axis, axis] if is_gradient else []
        writes = [axis, axis, axis, other] if is_gradient else [axis, other]
        length = operands[1].shape[axis]
        scales = [
            1 if a is None else x.shape[a] // length for x, a in zip(operands, reads, strict=True)
        ]
        outputs = tuple(writes[: len(call.outputs)])
        yield TilingRule(length, tuple(reads), outputs, call.unchanged, scaled_spans(scales))


def foreign_call(call: Call) -> Iterator[TilingRule]:
    """With `expand_dims`, an operand that wasn't mapped has one row, which every tile reads."""

    def run(axis: int, length: int, _: Any, *operands: Any) -> Any:
        avals = (aval.update(shape=with_item(aval.shape, axis, length)) for aval in call.outputs)
        return call.bind(*operands, result_avals=tuple(avals))

    for axis, length in enumerate(call.shape[: _jax.vmapped_rank(call.equation)]):
        reads = tuple(axis if x.shape[axis] == length else None for x in call.operands)
        yield TilingRule(length, reads, (axis,) * len(call.outputs), partial(run, axis))


def pallas_call(call: Call) -> Iterator[TilingRule]:
    def run(grid_axis: int, axes: list[int | None], length: int, _: Any, *operands: Any) -> Any:
        return call.bind(
            *operands, **_jax.with_shorter_grid(call.equation, grid_axis, axes, length)
        )

    count = len(call.operands)
    for grid_axis, axes in _jax.vmapped_grid_axes(call.equation):
        if None not in axes[count:]:
            length, run_tile = call.shape[axes[count] or 0], partial(run, grid_axis, axes)
            yield TilingRule(length, tuple(axes[:count]), tuple(axes[count:]), run_tile)
