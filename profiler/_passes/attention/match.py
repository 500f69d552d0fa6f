"""Finds attention by abstract interpretation, following a product's values through the graph.

Each value that the product leads to gets a term, and names for its axes. A later product is one of
attention's results if its operands' terms and axes prove that. Whatever isn't understood gets no
term, and so leads to no result.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..._ir import CHEAP, Graph, Op, Operand, Value, once_per_graph
from . import terms
from .axes import Axes, Named, flat, narrowed, only_reshapes, parameter, reshaped
from .dataflow import Dataflow
from .masks import MOST_FILL, Mask, masks_in, pattern_of
from .operands import FLOAT_TYPES, NARROW_TYPES, scaling, source_of
from .products import Attention, as_result, as_scores, as_weights_gradient
from .terms import Logits, Monomial, Polynomial, RowMaximum, Term

_ELEMENTWISE = frozenset(
    {"add", "add_any", "convert_element_type", "div", "exp", "integer_pow", "max", "mul", "neg"}
    | {"select_n", "sub"}
)
_LANDMARKS = "dot_general", "exp", "reduce_sum", "dot_general"


class _Known(NamedTuple):
    axes: Axes
    term: Term


@once_per_graph
def may_attend(graph: Graph) -> bool:
    """A quick test for a product, an exponential, a sum and a product, each fed by the last."""
    arrays = [aval for aval in graph.avals if isinstance(aval, jax.core.ShapedArray)]
    # The kernel's results would lack a sharding in their types.
    has_typed_sharding = any(any(aval.sharding.spec) for aval in arrays)
    if has_typed_sharding or all(aval.dtype not in NARROW_TYPES for aval in arrays):
        return False
    reached: dict[Value, int] = {}
    for op in graph.ops:
        count = max((reached.get(value, 0) for value in op.inputs), default=0)
        count += op.name == _LANDMARKS[count]
        if count == len(_LANDMARKS):
            return True
        if op.name == "dot_general":
            reached[op.outputs[0]] = 1
        elif count and (op.name in CHEAP or op.name.startswith("reduce_")):
            reached |= dict.fromkeys(op.outputs, count)
    return False


@once_per_graph
def attentions_in(graph: Graph) -> list[Attention]:
    """All attention in the graph, even where something else reads its scores or weights."""
    if not may_attend(graph):
        return []
    flow, found = Dataflow(graph), []
    for op in graph.ops:
        for side in (0, 1) if op.name == "dot_general" else ():
            if scores := as_scores(flow, op, side):
                attention, axes, logits = scores
                _Interpreter(flow, attention).run(_Known(axes, logits))
                if attention.results and "value" in attention.arrays:
                    found.append(attention)
                    break
    return found


class _Interpreter:
    def __init__(self, flow: Dataflow, attention: Attention) -> None:
        self._flow, self._graph, self._attention = flow, flow.graph, attention
        self._known: dict[Value, _Known] = {}

    def run(self, scores: _Known) -> None:
        """Visits operations in the graph's order, so that their operands already have their
        terms."""
        flow, first = self._flow, self._attention.scores
        waiting, seen = [flow.positions[first]], {first}
        while waiting:
            op = self._graph.ops[heapq.heappop(waiting)]
            if not (known := scores if op is first else self._interpret(op)):
                continue
            self._known[op.outputs[0]] = known
            for reader in flow.readers[op.outputs[0]]:
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(waiting, flow.positions[reader])

    def _of(self, operand: Operand) -> _Known | None:
        return self._known.get(operand) if isinstance(operand, Value) else None

    def _interpret(self, op: Op) -> _Known | None:
        if len(op.outputs) != 1:
            return None
        if getattr(self._graph.avals[op.outputs[0]], "dtype", None) not in FLOAT_TYPES:
            return None
        if op.name == "dot_general":
            self._note_result(op)
            return None
        if op.name in _ELEMENTWISE:
            axes = self._axes_of(op, [known.axes for x in op.inputs if (known := self._of(x))])
            term = None if axes is None else self._elementwise(op, axes)
        elif len(op.operands) == 1:
            axes, term = self._moved(op, self._known[op.inputs[0]])
        else:
            return None
        logits = self._attention.logits
        if isinstance(term, dict) and logits and self._attention.pattern != "unknown":
            term = terms.without_masks(term, logits.masks)
        return None if axes is None or term is None else _Known(axes, term)

    def _note_result(self, product: Op) -> None:
        for side, operand in enumerate(product.operands):
            if (known := self._of(operand)) and isinstance(known.term, dict):
                result = as_result(
                    self._flow, self._attention, product, side, known.axes, known.term
                )
                if result:
                    self._attention.results[product] = result

    def _moved(self, op: Op, known: _Known) -> tuple[Axes | None, Term | None]:
        """The axes and the term after a view, or after a reduction along the keys."""
        (axes, term), shape = known, self._graph.avals[op.outputs[0]].shape
        if only_reshapes(self._graph, op):
            return reshaped(axes, shape), term
        if op.name == "transpose":
            return tuple(axes[number] for number in parameter(op, "permutation")), term
        if op.name == "broadcast_in_dim":
            named = dict(zip(parameter(op, "broadcast_dimensions"), axes, strict=True))
            return self._axes_of(op, [tuple(named.get(n, ()) for n in range(len(shape)))]), term
        if op.name in ("reduce_max", "reduce_sum"):
            reduced = parameter(op, "axes")
            kept = tuple(merged for number, merged in enumerate(axes) if number not in reduced)
            if flat(axes[number] for number in reduced) != [self._attention.key]:
                return None, None
            if op.name == "reduce_max" and isinstance(term, Logits):
                return kept, RowMaximum(term)
            if op.name == "reduce_sum" and isinstance(term, dict):
                return kept, terms.row_sum(term)
        return None, None

    def _axes_of(self, op: Op, operands: Sequence[Axes]) -> Axes | None:
        """The axes of an elementwise result. A row's statistic may be broadcast only along keys."""
        key, axes = self._attention.key, []
        for number, size in enumerate(self._graph.avals[op.outputs[0]].shape):
            named = {operand[number] for operand in operands if operand[number]}
            if len(named) > 1 or (not named and size not in (1, key.size)):
                return None
            axes.append(named.pop() if named else (key,) if size > 1 else ())
        return tuple(axes) if len(set(flat(axes))) == len(flat(axes)) else None

    def _elementwise(self, op: Op, axes: Axes) -> Term | None:
        if scaled := scaling(self._flow, op):
            dtype = self._graph.avals[op.outputs[0]].dtype
            return _times(self._known[scaled[1]].term, scaled[0], dtype)
        if op.name == "select_n":
            return self._selected(op, axes)
        known = [found.term if found else None for found in map(self._of, op.operands)]
        if any(isinstance(term, Logits | RowMaximum) for term in known):
            return self._before_exponential(op, axes, known)
        # The gradient of the row's maximum cancels, before it is spread over the ties.
        if op.name in ("mul", "div") and (known[0] == {} or (op.name == "mul" and known[1] == {})):
            return {}
        polynomials = [self._polynomial(operand, axes) for operand in op.operands]
        first, last = polynomials[0], polynomials[-1]
        if first is None or last is None:
            return None
        if op.name == "integer_pow":
            return terms.power(first, parameter(op, "y"))
        if op.name in ("add", "add_any", "sub"):
            return terms.add(first, terms.scaled(last, -1) if op.name == "sub" else last)
        if op.name not in ("mul", "div"):
            return None
        factor = last if op.name == "mul" else terms.power(last, -1)
        return None if factor is None else terms.multiply(first, factor)

    def _before_exponential(self, op: Op, axes: Axes, known: Sequence[Term | None]) -> Term | None:
        side = 0 if known[0] is not None else 1
        term, other = known[side], op.operands[-1 - side]
        if isinstance(term, RowMaximum):
            return term if op.name == "max" and self._flow.number(other) == -np.inf else None
        if not isinstance(term, Logits):
            return None
        if op.name == "exp":
            return self._exponential(op, term)
        if term.is_shifted or not (op.name == "add" or (op.name == "sub" and side == 0)):
            return None
        if op.name == "sub" and known[1] == RowMaximum(term):
            return term._replace(is_shifted=True, empty_row_is_nan=-np.inf in term.fills)
        if isinstance(other, Value) and self._flow.is_constant(other):
            masks = masks_in(self._flow, self._named(other, axes), keeps_zeros=True)
            sign = 1 if op.name == "add" else -1
            added = {mask._replace(later_scale=sign) for mask in masks}
            return term._replace(masks=term.masks | added)
        return None

    def _exponential(self, op: Op, logits: Logits) -> Polynomial | None:
        attention = self._attention
        if attention.logits is None:
            if not 0 < logits.scale < np.inf or not all(fill <= MOST_FILL for fill in logits.fills):
                return None
            pattern = pattern_of(self._flow, logits.masks, attention.query, attention.key)
            if pattern == "unknown" and not _averages_empty_rows(logits):
                return None
            attention.logits, attention.pattern = logits, pattern
            attention.weights_bytes = self._graph.sizes[op.outputs[0]]
        return {Monomial(e=1): 1} if logits == attention.logits else None

    def _selected(self, op: Op, axes: Axes) -> Term | None:
        if not (selection := self._selection(op, axes)):
            return None
        kept, fill, masks = selection
        if not (known := self._of(kept)):
            return None
        if isinstance(term := known.term, Logits) and not term.is_shifted:
            fills = term.fills | {fill} if masks else term.fills
            return term._replace(masks=term.masks | masks, fills=fills)
        return terms.masked(term, masks) if isinstance(term, dict) and fill == 0 else None

    def _selection(self, op: Op, axes: Axes) -> tuple[Operand, float, frozenset[Mask]] | None:
        """For a choice between an array and a number: both, and the masks that keep the array."""
        which, *cases = op.operands
        if len(cases) == 2 and isinstance(which, Value):
            for index, case in enumerate(cases):
                if (fill := self._flow.number(case)) is not None:
                    named = self._named(which, axes)
                    is_boolean = self._graph.avals[which].dtype == np.bool
                    masks = masks_in(self._flow, named, keeps_zeros=index == 1)
                    return (cases[1 - index], fill, masks) if is_boolean else None
        return None

    def _polynomial(self, operand: Operand, axes: Axes) -> Polynomial | None:
        """The operand's polynomial. One that doesn't come from the scores can only be a number, or
        the gradient of the weights."""
        if known := self._of(operand):
            return known.term if isinstance(known.term, dict) else None
        if (number := self._flow.number(operand)) is not None:
            return terms.constant(number)
        if not isinstance(operand, Value):
            return None
        scale, source = source_of(self._flow, self._named(operand, axes), stops_at_narrow=False)
        op, found = self._graph.makers.get(source.value), None
        if op and op.name == "dot_general":
            multiple = as_weights_gradient(self._flow, self._attention, op, source.axes)
            found = {Monomial(d=1): multiple} if multiple else None
        elif op and op.name == "select_n" and (selection := self._selection(op, source.axes)):
            kept, fill, masks = selection
            inner = self._polynomial(kept, source.axes) if fill == 0 else None
            found = inner and terms.masked(inner, masks)
        return terms.scaled(found, scale) if found else None

    def _named(self, value: Value, axes: Axes) -> Named:
        return Named(value, narrowed(axes, self._graph.avals[value].shape))


def _times(term: Term, factor: float, dtype: np.dtype) -> Term | None:
    """The term, multiplied by a number and cast to `dtype`."""
    if isinstance(term, dict):
        return terms.scaled(term, factor)
    if factor <= 0:
        return None
    logits = term.logits if isinstance(term, RowMaximum) else term
    masks = {
        mask._replace(later_scale=factor * mask.later_scale) if mask.later_scale else mask
        for mask in logits.masks
    }
    # A fill that overflows makes NaN of a row that is wholly masked.
    with np.errstate(over="ignore"):
        fills = {float(np.float64(factor * fill).astype(dtype)) for fill in logits.fills}
    scale = factor * logits.scale
    logits = logits._replace(scale=scale, masks=frozenset(masks), fills=frozenset(fills))
    return RowMaximum(logits) if isinstance(term, RowMaximum) else logits


def _averages_empty_rows(logits: Logits) -> bool:
    """Whether the logits of a row that is wholly masked are all the same. An added mask leaves the
    scores in them, as far as they survive its rounding."""
    is_added = any(mask.later_scale for mask in logits.masks)
    return logits.is_shifted and len(logits.fills) == 1 and not is_added
