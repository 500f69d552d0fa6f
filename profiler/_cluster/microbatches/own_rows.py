"""Recognises `x[arange(len(x)), labels]` and its gradient, which keep the examples apart.

To XLA they index the batch's axis like any other, so the indices themselves have to be looked at.
"""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import NDArray

from ..._ir import Op, Operand, Value, evaluate, needed_ops
from .axes import Axes, BatchAxis, Tiling, agree

if TYPE_CHECKING:
    from .flow import Flow


def find_own_rows(flow: "Flow", op: Op, known: Axes) -> Tiling | None:
    if not op.equation or not (op.name == "gather" or op.name.startswith("scatter")):
        return None
    graph, numbers = flow.graph, op.equation.params["dimension_numbers"]
    table, indices = (graph.aval_of(operand).shape for operand in op.operands[:2])
    if op.name == "gather":
        indexed, collapsed = numbers.start_index_map, numbers.collapsed_slice_dims
        windows, rank = numbers.offset_dims, graph.avals[op.outputs[0]].ndim
    else:
        indexed, collapsed = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        windows, rank = numbers.update_window_dims, graph.aval_of(op.operands[2]).ndim
    rows = [axis for axis in range(rank) if axis not in windows]

    def candidates(axis: int, length: int) -> list[BatchAxis]:
        strides = {own.stride for own in known if own} | {max(1, length // flow.batch_size)}
        return [BatchAxis(axis, s) for s in sorted(strides) if not length % (s * flow.batch_size)]

    of_indices = [own for axis in range(len(rows)) for own in candidates(axis, indices[axis])]
    for place, axis in enumerate(indexed):
        of_table = candidates(axis, table[axis]) if axis in collapsed else []
        column = _column(flow, op.operands[1], place) if of_table and of_indices else None
        if column is None or column.min() < 0 or column.max() >= table[axis]:
            continue
        for in_table in of_table:
            for in_indices in of_indices:
                in_rows = in_indices._replace(axis=rows[in_indices.axis])
                axes = (in_table, in_indices, in_rows) + (in_table,) * (op.name != "gather")
                if agree(known, axes) and _names_own_rows(column, in_indices, in_table, flow):
                    return Tiling(axes[:-1], axes[-1:], own_rows=place)
    return None


def _names_own_rows(column: NDArray[Any], reader: BatchAxis, row: BatchAxis, flow: "Flow") -> bool:
    column = np.moveaxis(column, reader.axis, -1).astype(np.int64)
    readers = np.arange(column.shape[-1]) // reader.stride
    return not ((column // row.stride - readers) % flow.batch_size).any()


def _column(flow: "Flow", indices: Operand, place: int) -> NDArray[Any] | None:
    """`indices[..., place]`, if it is a constant. Autodiff passes it from one scan to another."""
    if not isinstance(indices, Value):
        return None
    graph, maker = flow.graph, flow.makers.get(indices)
    shape = graph.avals[indices].shape
    if indices in graph.arguments:
        outer = flow.outer_operand(indices)
        column = outer and _column(*outer, place)
        if column is None or column.ndim < len(shape):
            return column  # type: ignore[return-value]
        return column[0] if len(column) and (column == column[0]).all() else None
    if maker and maker.name == "copy":
        return _column(flow, maker.operands[0], place)
    if maker and maker.name == "scan" and (inner := flow.stacked_result(maker, indices)):
        column = _column(*inner, place)
        return None if column is None else np.broadcast_to(column, shape[:-1])
    is_joined = maker and maker.equation and maker.name == "concatenate"
    if is_joined and maker.equation.params["dimension"] == len(shape) - 1:  # type: ignore[union-attr]
        for part in maker.operands:  # type: ignore[union-attr]
            if place < (width := graph.aval_of(part).shape[-1]):
                return _column(flow, part, place)
            place -= width
    return _constant_column(flow, indices, place)


def _constant_column(flow: "Flow", indices: Value, place: int) -> NDArray[Any] | None:
    graph = flow.graph
    ops = needed_ops(graph.ops, [indices], effects=False)
    if any(not set(graph.arguments).isdisjoint(op.inputs) or op.has_effects for op in ops):
        return None
    return np.asarray(jax.jit(lambda: evaluate(ops, dict(graph.constants))[indices])())[..., place]
