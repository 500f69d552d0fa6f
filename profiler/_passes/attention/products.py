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
"""The last three stand for their gradients."""

_KEY, _FEATURE = -1, -2
"""The numbers of two axes. The others have those of the queries' dimensions."""


class Result(NamedTuple):
    """A product that is a multiple of what the kernel gives."""

    role: Role
    scale: float
    axes: Axes


@dataclass(eq=False)
class Attention:
    """It is filled in as the graph is read."""

    scores: Op
    shared: Sequence[Axis]
    """The batch's and the key heads' axes, which queries and keys both have."""
    rows: Sequence[Axis]
    """Those that only the queries have: their positions, and heads that share a key head."""
    key: Axis
    feature: Axis
    arrays: dict[Role, Named]
    """The output stands for its cotangent."""
    logits: Logits | None = None
    pattern: Pattern = "unknown"
    weights_bytes: int = 0
    results: dict[Op, Result] = field(default_factory=dict)

    @property
    def query(self) -> Axis:
        """Any of the rows' axes is right. A causal mask goes along one as long as the keys'."""
        return max(self.rows, key=lambda axis: (axis.size == self.key.size, axis.size))

    @property
    def has_gradient(self) -> bool:
        return any(result.role != "output" for result in self.results.values())

    def takes(self, role: Role, operand: Scaled | None) -> bool:
        """Whether that is its array for the role. The first that is offered becomes it."""
        own = self.rows if role in ("query", "output") else [self.key]
        if not operand or set(flat(operand.array.axes)) != {*self.shared, *own, self.feature}:
            return False
        return self.arrays.setdefault(role, operand.array) == operand.array


def as_scores(flow: Dataflow, product: Op, side: int) -> tuple[Attention, Axes, Logits] | None:
    """Takes that operand for the queries, and the other for the keys."""
    graph, (summed, shared) = flow.graph, parameter(product, "dimension_numbers")
    if graph.avals[product.outputs[0]].dtype not in FLOAT_TYPES:
        return None
    shape, other_shape = (graph.aval_of(product.operands[own]).shape for own in (side, 1 - side))
    own = [(Axis(number, size),) if size > 1 else () for number, size in enumerate(shape)]
    rows = flat(own[number] for number in free_dimensions(graph, product, side))
    features = flat(own[number] for number in summed[side])
    lengths = [other_shape[number] for number in free_dimensions(graph, product, 1 - side)]
    lengths = [length for length in lengths if length > 1]
    if not rows or len(features) != 1 or len(lengths) != 1 or 0 in (*shape, *other_shape):
        return None
    key, feature = Axis(_KEY, lengths[0]), Axis(_FEATURE, features[0].size)
    own[features[0].number] = (feature,)
    other, made = _across(flow, product, side, tuple(own), key)
    queries = narrow_operand(flow, product, side, tuple(own))
    keys = narrow_operand(flow, product, 1 - side, other)
    if not (queries and keys):
        return None
    batch = sorted(flat(own[number] for number in shared[side]))
    arrays: dict[Role, Named] = {"query": queries.array, "key": keys.array}
    attention = Attention(product, batch, rows, key, feature, arrays)
    return attention, made, Logits(queries.scale * keys.scale)


def as_weights_gradient(flow: Dataflow, attention: Attention, product: Op, axes: Axes) -> float:
    """The multiple that it is of the product of the cotangent and the values, or else 0."""
    graph, (summed, shared) = flow.graph, parameter(product, "dimension_numbers")
    free, scale, roles = iter(axes[len(shared[0]) :]), 1.0, set()
    for side in (0, 1):
        shape = graph.aval_of(product.operands[side]).shape
        if [shape[own] for own in summed[side] if shape[own] != 1] != [attention.feature.size]:
            return 0
        named = dict(zip(shared[side], axes, strict=False))
        named |= {own: next(free) for own in free_dimensions(graph, product, side)}
        named |= {own: (attention.feature,) if shape[own] > 1 else () for own in summed[side]}
        own_axes = tuple(named[number] for number in range(len(shape)))
        role: Role = "value" if attention.key in flat(own_axes) else "output"
        operand = narrow_operand(flow, product, side, own_axes)
        if not (operand and attention.takes(role, operand)):
            return 0
        scale *= operand.scale
        roles.add(role)
    return scale if len(roles) == 2 else 0


def as_result(
    flow: Dataflow, attention: Attention, product: Op, side: int, axes: Axes, term: Polynomial
) -> Result | None:
    """That operand has those axes, and is that term."""
    graph, logits = flow.graph, attention.logits
    other = graph.aval_of(product.operands[1 - side]).shape
    lengths = [other[number] for number in free_dimensions(graph, product, 1 - side)]
    if not logits or [length for length in lengths if length != 1] != [attention.feature.size]:
        return None
    summed = set(flat(axes[own] for own in parameter(product, "dimension_numbers")[0][side]))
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
    """From one operand's axes: those of the other, which has one of its own, and the result's."""
    graph, (summed, shared) = flow.graph, parameter(product, "dimension_numbers")
    other = [
        (free,) if size > 1 else () for size in graph.aval_of(product.operands[1 - side]).shape
    ]
    for pair in (summed, shared):
        for own, theirs in zip(pair[side], pair[1 - side], strict=True):
            other[theirs] = axes[own]
    both = {side: axes, 1 - side: tuple(other)}
    made = [axes[number] for number in shared[side]]
    for operand in (0, 1):
        made += [both[operand][number] for number in free_dimensions(graph, product, operand)]
    return tuple(other), tuple(made)
