"""What a mask is made of, and what its values show, if they are known before the step runs."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .axes import Axes, Axis, Named, before_view, flat, narrowed
from .dataflow import Dataflow

MOST_FILL = -3e4
"""A number counts as minus infinity if it is at most this. In float16, little is lower."""
_ELEMENTS_AT_ONCE = 1 << 22

Pattern = Literal["full", "causal", "no empty row", "unknown"]


class Mask(NamedTuple):
    array: Named
    keeps_zeros: bool = False
    """Whether a query attends to the keys where the array is zero, or to the others."""
    later_scale: float | None = None
    """If the array is added to the scores: what it is multiplied by on its way to the softmax."""

    def allows(self, elements: Any) -> Any:
        return elements == 0 if self.keeps_zeros else elements != 0


def masks_in(flow: Dataflow, array: Named, keeps_zeros: bool) -> frozenset[Mask]:
    """The terms of a conjunction, each as it was before it was broadcast."""
    graph, masks, waiting = flow.graph, set(), [array]
    while waiting:
        value, axes = waiting.pop()
        value = flow.first(value)
        op, number = graph.makers.get(value), flow.number(value)
        if number is not None and (number == 0) == keeps_zeros:
            continue
        if not op or op.inputs != op.operands:
            masks.add(Mask(Named(value, axes), keeps_zeros))
        elif op.inputs and (before := before_view(graph, op, axes)) is not None:
            waiting.append(Named(op.inputs[0], before))
        elif op.name == "and" and graph.avals[value].dtype == np.bool and not keeps_zeros:
            waiting += [Named(x, narrowed(axes, graph.avals[x].shape)) for x in op.inputs]
        else:
            masks.add(Mask(Named(value, axes), keeps_zeros))
    return frozenset(masks)


def pattern_of(flow: Dataflow, masks: frozenset[Mask], query: Axis, key: Axis) -> Pattern:
    """The pattern of keys that all the masks allow. "unknown" means that a query may have none."""
    if not all(flow.is_constant(mask.array.value) for mask in masks):
        return "unknown"
    # Each layer has the same masks.
    if (masks, query, key) not in flow.memo:
        flow.memo[masks, query, key] = _evaluated(flow, masks, query, key)
    return flow.memo[masks, query, key]


def _evaluated(flow: Dataflow, masks: frozenset[Mask], query: Axis, key: Axis) -> Pattern:
    is_full, is_causal = True, query.size == key.size
    for indices in _blocks_of_rows(masks, query, key) if masks else ():
        allowed = np.ones([1] * len(indices), bool)
        for mask in masks:
            elements = flow.elements(mask.array.value, _merged(indices, mask.array.axes))
            allows = mask.allows(elements)
            if mask.later_scale is not None:
                is_low = elements.astype(np.float64) * mask.later_scale <= MOST_FILL
                if not np.all(allows | is_low):
                    return "unknown"
            allowed = allowed & allows
        if not allowed.any(axis=-1).all():
            return "unknown"
        is_full = is_full and bool(allowed.all())
        is_causal = is_causal and bool(np.all(allowed == (indices[query] >= indices[key])))
    return "full" if is_full else "causal" if is_causal else "no empty row"


def _blocks_of_rows(masks: Iterable[Mask], query: Axis, key: Axis) -> Iterator[dict[Axis, Any]]:
    """Index grids, as from `np.ix_`, for some queries at a time and with the keys last. A long
    sequence's whole mask would take gigabytes."""
    others = sorted({axis for mask in masks for axis in flat(mask.array.axes)} - {query, key})
    step = max(1, _ELEMENTS_AT_ONCE // key.size)
    for start in range(0, query.size, step):
        rows = np.arange(start, min(start + step, query.size))
        grid = np.ix_(*(np.arange(axis.size) for axis in others), rows, np.arange(key.size))
        yield dict(zip((*others, query, key), grid, strict=True))


def _merged(indices: dict[Axis, Any], axes: Axes) -> list[Any]:
    merged = []
    for dimension in axes:
        index = 0
        for axis in dimension:
            index = index * axis.size + indices[axis]
        merged.append(index)
    return merged
