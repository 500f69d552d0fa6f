"""Where the examples lie in an operation's operands and outputs, given some of those places."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import lax

from ..._ir import Graph, Op
from ..._passes.tile import TilingRule, all_rules, has_rule

SUM = "reduce_sum"

_SCATTER_REDUCTIONS = {
    "scatter-add": SUM,
    "scatter-sub": SUM,
    "scatter-max": "reduce_max",
    "scatter-min": "reduce_min",
}
# The writer tells these where their microbatch lies.
POSITIONAL = frozenset({"iota", "random_bits"})


class BatchAxis(NamedTuple):
    """The place `p` along it belongs to the example `p // stride % batch_size`.

    So the axis may have others merged into it, on either side of the examples.
    """

    axis: int
    stride: int = 1

    def moved(self, by: int) -> "BatchAxis":
        return self._replace(axis=self.axis + by)


Axes = tuple[BatchAxis | None, ...]


@dataclass(frozen=True)
class Tiling:
    """How an operation runs on one microbatch."""

    operands: Axes
    outputs: Axes
    reduction: str = SUM
    """The primitive that joins the microbatches' shares of an output that has no axis."""
    summands: tuple[int, ...] = ()
    """The operands that such an output starts from, and which must count only once."""
    own_rows: int | None = None
    """The column of a gather's or scatter's indices that names each example's own row."""
    is_opaque: bool = False


def takes_rules(op: Op) -> bool:
    """A custom kernel is resized by tracing it again, which needs no `vmap`."""
    return has_rule(op) and op.name not in ("ffi_call", "pallas_call", "pure_callback")


def find_tiling(graph: Graph, op: Op, known: Axes, batch_size: int) -> Tiling | None:
    """`known` has an entry for each operand, and then for each output."""
    if op.name == "reshape":
        return _reshape(graph, op, known, batch_size)
    strides = {own.stride for own in known if own}
    if len(strides) > 1:
        return None
    stride = strides.pop()
    if tiling := _whole_batches_side_by_side(graph, op, known, batch_size * stride):
        return tiling
    for rule in all_rules(graph, op) if takes_rules(op) else ():
        axes = tuple(
            None if a is None else BatchAxis(a, stride) for a in rule.operands + rule.outputs
        )
        reduction = _reduction(op, rule) if rule.totals else SUM
        if (
            reduction
            and agree(known, axes)
            and (op.name in POSITIONAL or not rule.reads_start)
            and _reads_its_own_place(graph, op, rule)
        ):
            summands = (0,) if rule.totals and not rule.fold and reduction == SUM else ()
            return Tiling(axes[: len(op.operands)], axes[len(op.operands) :], reduction, summands)
    return None


def agree(known: Sequence[BatchAxis | None], axes: Sequence[BatchAxis | None]) -> bool:
    return all(own is None or own == axis for own, axis in zip(known, axes, strict=True))


def _reduction(op: Op, rule: TilingRule) -> str | None:
    if op.name.startswith("reduce_"):
        return op.name
    return SUM if rule.fold is lax.add else _SCATTER_REDUCTIONS.get(op.name)


def _reads_its_own_place(graph: Graph, op: Op, rule: TilingRule) -> bool:
    """A window, a shift or a stride along the axis would read other examples."""
    if not rule.halo:
        return True
    for place in (range(1), range(rule.length - 1, rule.length)):
        for operand, axis, span in zip(
            op.operands, rule.operands, rule.halo(place).spans, strict=True
        ):
            if axis is not None and (span, graph.aval_of(operand).shape[axis]) != (
                place,
                rule.length,
            ):
                return False
    return True


def _reshape(graph: Graph, op: Op, known: Axes, batch_size: int) -> Tiling | None:
    assert op.equation
    shape = graph.aval_of(op.operands[0]).shape
    order = op.equation.params["dimensions"] or range(len(shape))
    old, new = [shape[axis] for axis in order], graph.avals[op.outputs[0]].shape

    def carried_over(
        own: BatchAxis, source: Sequence[int], target: Sequence[int]
    ) -> BatchAxis | None:
        flat_stride = own.stride * math.prod(source[own.axis + 1 :])
        for axis, length in enumerate(target if flat_stride else ()):
            row = math.prod(target[axis + 1 :])
            if row and flat_stride % row == 0 == (row * length) % (flat_stride * batch_size):
                return BatchAxis(axis, flat_stride // row)
        return None

    operand, output = known
    if operand:
        output = carried_over(operand._replace(axis=order.index(operand.axis)), old, new)
    elif output and (found := carried_over(output, new, old)):
        operand = found._replace(axis=order[found.axis])
    return Tiling((operand,), (output,)) if operand and output else None


def _whole_batches_side_by_side(graph: Graph, op: Op, known: Axes, period: int) -> Tiling | None:
    """Tiles a join or a cut of whole batches, such as that of two views of each image."""
    if not op.equation or op.name not in ("concatenate", "split", "tile", "pad", "slice"):
        return None
    own, parameters = next(filter(None, known)), op.equation.params
    if op.name == "pad":
        *borders, interior = parameters["padding_config"][own.axis]
        is_plain = not interior
    elif op.name == "slice":
        borders = [parameters["start_indices"][own.axis]]
        is_plain = not parameters["strides"] or parameters["strides"][own.axis] == 1
    else:
        borders, is_plain = [], True
    shapes = [graph.aval_of(x).shape for x in op.operands + op.outputs]
    borders += [shape[own.axis] for shape in shapes if shape]
    axes = tuple(own if shape else None for shape in shapes)
    if is_plain and agree(known, axes) and not any(border % period for border in borders):
        return Tiling(axes[: len(op.operands)], axes[len(op.operands) :])
    return None
