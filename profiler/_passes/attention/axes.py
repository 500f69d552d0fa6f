"""Names the axes of arrays, so that transposes and reshapes don't change what a value is."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..._ir import Graph, Op, Value

_COPIES = frozenset({"copy", "name", "sharding_constraint", "stop_gradient"})
"""The step runs on one device and is differentiated already, so these only hand a value on."""


class Axis(NamedTuple):
    number: int
    size: int


Axes = tuple[tuple[Axis, ...], ...]
"""For each dimension of an array, the axes that it merges, major first. One of size 1 has none."""


class Named(NamedTuple):
    value: Value
    axes: Axes


def flat(axes: Iterable[Sequence[Axis]]) -> list[Axis]:
    return [axis for merged in axes for axis in merged]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def parameter(op: Op, name: str) -> Any:
    assert op.equation
    return op.equation.params[name]


def is_copy(graph: Graph, op: Op) -> bool:
    if op.name != "reduce_precision":
        return op.name in _COPIES
    # `jax.checkpoint` rounds what it saves to the precision that it already has.
    info = jnp.finfo(graph.avals[op.outputs[0]].dtype)
    return (
        parameter(op, "exponent_bits") >= info.nexp and parameter(op, "mantissa_bits") >= info.nmant
    )


def only_reshapes(graph: Graph, op: Op) -> bool:
    """Whether its result has its operand's elements, in their order."""
    if op.name == "reshape":
        return parameter(op, "dimensions") is None
    if op.name == "broadcast_in_dim" and not is_ascending(parameter(op, "broadcast_dimensions")):
        return False
    if op.name in ("broadcast_in_dim", "reduce_sum", "squeeze"):
        return graph.aval_of(op.operands[0]).size == graph.avals[op.outputs[0]].size
    return is_copy(graph, op)


def is_ascending(numbers: Sequence[int]) -> bool:
    return list(numbers) == sorted(numbers)


def reshaped(axes: Axes, shape: Sequence[int]) -> Axes | None:
    """The axes after a reshape, or None if that would split an axis."""
    left, dimensions = flat(axes), []
    for size in shape:
        merged: list[Axis] = []
        while left and size_of(merged) < size:
            merged.append(left.pop(0))
        if size_of(merged) != size:
            return None
        dimensions.append(tuple(merged))
    return None if left else tuple(dimensions)


def narrowed(axes: Axes, shape: Sequence[int]) -> Axes:
    """The axes of an operand that is broadcast along its dimensions of size 1, or is a scalar."""
    return tuple(merged if size > 1 else () for merged, size in zip(axes, shape, strict=False))


def before_view(graph: Graph, op: Op, axes: Axes) -> Axes | None:
    """The operand's axes, given the result's. None unless it only moves or repeats elements."""
    if only_reshapes(graph, op):
        return reshaped(axes, graph.aval_of(op.operands[0]).shape)
    if op.name == "transpose":
        order = parameter(op, "permutation")
        return tuple(axes[order.index(dimension)] for dimension in range(len(axes)))
    if op.name == "broadcast_in_dim":
        kept = tuple(axes[dimension] for dimension in parameter(op, "broadcast_dimensions"))
        return narrowed(kept, graph.aval_of(op.operands[0]).shape)
    return None


def free_dimensions(graph: Graph, product: Op, side: int) -> list[int]:
    """The dimensions of a `dot_general`'s operand that are neither contracted nor batched."""
    summed, shared = parameter(product, "dimension_numbers")
    rank = graph.aval_of(product.operands[side]).ndim
    return [n for n in range(rank) if n not in (*summed[side], *shared[side])]


def rearranged(array: Any, axes: Axes, wanted: Axes) -> Any:
    """Reshapes and transposes to the wanted axes. A dimension with none of the array's gets size
    1."""
    present = flat(axes)
    order = [present.index(axis) for axis in flat(wanted) if axis in present]
    shape = [size_of(axis for axis in merged if axis in present) for merged in wanted]
    return array.reshape([axis.size for axis in present]).transpose(order).reshape(shape)
