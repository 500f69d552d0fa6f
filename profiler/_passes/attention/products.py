"""Attention's six products: which axes each has, and which arrays it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..._ir import Op
from . import terms
from .axes import Axes, Axis, Named, flat, free_dimensions, parameter
from .dataflow import Dataflow
from .masks import Pattern
from .operands import FLOAT_TYPES, Scaled, ends_narrow, narrow_operand
from .terms import Logits, Polynomial

Role = Literal["output", "query", "key", "value"]
"""What a product computes. The last three stand for the gradients of those arrays."""

_KEY, _FEATURE = -1, -2
"""The numbers of two axes. The other axes are numbered by the queries' dimensions."""


class Result(NamedTuple):
    """A product that is a multiple of what the kernel gives."""

    role: Role
    scale: float
    axes: Axes


@dataclass(eq=False)
class Attention:
    """One attention in a graph. The interpreter fills it in as it reads on."""

    scores: Op
    shared: Sequence[Axis]
    """The batch's and the key heads' axes, which queries and keys both have."""
    rows: Sequence[Axis]
    """The axes that only the queries have: their positions, and heads that share a key head."""
    key: Axis
    feature: Axis
    arrays: dict[Role, Named]
    """The arrays that the products read. Under "output" is the output's cotangent."""
    logits: Logits | None = None
    pattern: Pattern = "unknown"
    weights_bytes: int = 0
    results: dict[Op, Result] = field(default_factory=dict)

    @property
    def query(self) -> Axis:
        """The axis of the queries' positions. Any of `rows` is correct, but a causal mask goes
        along one that is as long as the keys'."""
        return max(self.rows, key=lambda axis: (axis.size == self.key.size, axis.size))

    @property
    def has_gradient(self) -> bool:
        return any(result.role != "output" for result in self.results.values())

    def takes(self, role: Role, operand: Scaled | None) -> bool:
        """Whether the operand is the array for that role. The first that is offered becomes it."""
        along = self.rows if role in ("query", "output") else [self.key]
        if not operand or set(flat(operand.array.axes)) != {*self.shared, *along, self.feature}:
            return False
        return self.arrays.setdefault(role, operand.array) == operand.array


def as_scores(flow: Dataflow, product: Op, side: int) -> tuple[Attention, Axes, Logits] | None:
    """Reads a product as attention's scores, with the queries on that `side`, if its axes allow."""
    graph, (summed, shared) = flow.graph, parameter(product, "dimension_numbers")
    if graph.avals[product.outputs[0]].dtype not in FLOAT_TYPES:
        return None
    shape, other_shape = (graph.aval_of(product.operands[n]).shape for n in (side, 1 - side))
    axes = [(Axis(number, size),) if size > 1 else () for number, size in enumerate(shape)]
    rows = flat(axes[number] for number in free_dimensions(graph, product, side))
    features = flat(axes[number] for number in summed[side])
    lengths = [other_shape[number] for number in free_dimensions(graph, product, 1 - side)]
    lengths = [length for length in lengths if length > 1]
    if not rows or len(features) != 1 or len(lengths) != 1 or 0 in (*shape, *other_shape):
        return None
    key, feature = Axis(_KEY, lengths[0]), Axis(_FEATURE, features[0].size)
    axes[features[0].number] = (feature,)
    other, made = _across(flow, product, side, tuple(axes), key)
    queries = narrow_operand(flow, product, side, tuple(axes))
    keys = narrow_operand(flow, product, 1 - side, other)
    if not (queries and keys):
        return None
    batch = sorted(flat(axes[number] for number in shared[side]))
    arrays: dict[Role, Named] = {"query": queries.array, "key": keys.array}
    attention = Attention(product, batch, rows, key, feature, arrays)
    return attention, made, Logits(queries.scale * keys.scale)


def as_weights_gradient(flow: Dataflow, attention: Attention, product: Op, axes: Axes) -> float:
    """The factor by which the product is a multiple of the cotangent times the values, or else
    0."""
    graph, (summed, shared) = flow.graph, parameter(product, "dimension_numbers")
    free, scale, roles = iter(axes[len(shared[0]) :]), 1.0, set()
    for side in (0, 1):
        shape = graph.aval_of(product.operands[side]).shape
        if [shape[n] for n in summed[side] if shape[n] != 1] != [attention.feature.size]:
            return 0
        named = dict(zip(shared[side], axes, strict=False))
        named |= {n: next(free) for n in free_dimensions(graph, product, side)}
        named |= {n: (attention.feature,) if shape[n] > 1 else () for n in summed[side]}
        operand_axes = tuple(named[number] for number in range(len(shape)))
        role: Role = "value" if attention.key in flat(operand_axes) else "output"
        operand = narrow_operand(flow, product, side, operand_axes)
        if not (operand and attention.takes(role, operand)):
            return 0
        scale *= operand.scale
        roles.add(role)
    return scale if len(roles) == 2 else 0


def as_result(
    flow: Dataflow, attention: Attention, product: Op, side: int, axes: Axes, term: Polynomial
) -> Result | None:
    """Reads a product as the output or a gradient, given the axes and the term of one operand."""
    graph, logits = flow.graph, attention.logits
    other = graph.aval_of(product.operands[1 - side]).shape
    lengths = [other[number] for number in free_dimensions(graph, product, 1 - side)]
    if not logits or [length for length in lengths if length != 1] != [attention.feature.size]:
        return None
    summed = set(flat(axes[n] for n in parameter(product, "dimension_numbers")[0][side]))
    over_keys = summed == {attention.key}
    if not over_keys and summed != set(attention.rows):
        return None

    gradient = terms.LOGITS_GRADIENT
    if attention.pattern == "unknown":
        # A row that is wholly masked has weights, but its scores get no gradient.
        gradient = terms.masked(gradient, logits.masks)
    role: Role
    reads: Role
    if scale := terms.ratio(term, terms.WEIGHTS):
        role, reads = ("output", "value") if over_keys else ("value", "output")
        # In float32 throughout, the step would have had more digits than the kernel gives.
        if not any(ends_narrow(flow, value) for value in (product.inputs[side], *product.outputs)):
            return None
    elif scale := terms.ratio(term, gradient):
        role, reads = ("query", "key") if over_keys else ("key", "query")
        scale /= logits.scale
    else:
        return None
    other_axes, made = _across(flow, product, side, axes, attention.feature)
    operand = narrow_operand(flow, product, 1 - side, other_axes)
    if not (operand and attention.takes(reads, operand)):
        return None
    return Result(role, scale * operand.scale, made)


def _across(flow: Dataflow, product: Op, side: int, axes: Axes, free: Axis) -> tuple[Axes, Axes]:
    """From one operand's axes: those of the other, whose free axis is `free`, and the result's."""
    graph, (summed, shared) = flow.graph, parameter(product, "dimension_numbers")
    other = [
        (free,) if size > 1 else () for size in graph.aval_of(product.operands[1 - side]).shape
    ]
    for pair in (summed, shared):
        for ours, theirs in zip(pair[side], pair[1 - side], strict=True):
            other[theirs] = axes[ours]
    both = {side: axes, 1 - side: tuple(other)}
    made = [axes[number] for number in shared[side]]
    for operand in (0, 1):
        made += [both[operand][number] for number in free_dimensions(graph, product, operand)]
    return tuple(other), tuple(made)
