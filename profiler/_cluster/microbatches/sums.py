"""Decides what becomes of each sum over the batch, and of all that follows from it.

Most are needed only by the update, which runs once the microbatches' shares are added up. One that
the examples' own work needs is a count, such as that of a mask, which a pass over the batch works
out before the pipeline starts. That can't be done for a sum of what the network computes, which is
refused unless it is a statistic of batch normalisation.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._ir import Op, Operand, Value, work
from .axes import SUM
from .batch_norm import is_batch_norm
from .errors import USE_A_MESH, UnsplittableError, inside
from .flow import Flow, LoopFlow
from .linear import summands
from .scopes import is_backward, is_cotangent, is_differentiated


class Kind(IntEnum):
    """What a value without the batch's axis is. A later kind outweighs an earlier one."""

    CONSTANT = auto()
    """It doesn't depend on the batch."""
    COUNT = auto()
    """It is known before the first microbatch starts."""
    SAME = auto()
    """Each microbatch works it out, and gets the same, such as a key that a scan carries."""
    STATISTIC = auto()
    """Each microbatch has its own, as if its sums were the whole batch's."""
    SHARE = auto()
    """Each microbatch has one term of it."""
    UPDATE = auto()
    """It is known once all microbatches are done."""


class Sums:
    def __init__(
        self,
        flow: Flow,
        from_network: Iterable[Value],
        kinds: Mapping[Value, Kind] | None = None,
        statistics: set[Any] | None = None,
    ) -> None:
        """`kinds` are those of a body's arguments, and None for the step itself."""
        self.flow, self._graph, self._is_body = flow, flow.graph, kinds is not None
        self._kinds = dict(kinds or {})
        self.reductions: dict[Value, str] = {}
        """The reduction that makes each value that comes straight from the examples."""
        self.summands: dict[Op, Sequence[int]] = {}
        """For each operation that is applied to shares, the operands that have to be shares."""
        self.bodies: dict[Op, Sequence[Sums]] = {}
        self.statistics = set() if statistics is None else statistics
        """The line and the shape of each statistic, by which a recomputed one is recognised."""
        self._from_network = set(from_network)
        self._cotangents: set[Value] = set()  # of statistics
        for op in self._graph.ops:
            if not self._from_network.isdisjoint(op.inputs) or self._is_a_layer(op):
                self._from_network.update(op.outputs)
            if op in flow.loops:
                self._enter(flow.loops[op])
            elif tiling := flow.tilings.get(op):
                self._check_operands(op)
                for output in (value for value in op.outputs if value not in flow.axes):
                    self._reduce(op, output, tiling.reduction)
            elif not self._kinds.keys().isdisjoint(op.inputs):
                self._kinds |= dict.fromkeys(op.outputs, self._kind_after(op))
        if not self._is_body:
            self._add_up_shared_weights_once()

    def kind(self, operand: Operand) -> Kind:
        is_value = isinstance(operand, Value)
        return self._kinds.get(operand, Kind.CONSTANT) if is_value else Kind.CONSTANT  # type: ignore[arg-type]

    def is_update(self, op: Op) -> bool:
        if op.outputs or self.flow.reads_examples(op):
            return any(self.kind(value) is Kind.UPDATE for value in op.outputs)
        return not self._is_body and any(self.kind(value) > Kind.COUNT for value in op.inputs)

    def _is_a_layer(self, op: Op) -> bool:
        """A product with frozen weights is network too: a counting pass would run it twice."""
        if not op.equation or not self.flow.reads_examples(op) or not work(op.equation)[0]:
            return False
        shapes = (self._graph.avals[v].shape for v in op.inputs if v not in self.flow.axes)
        return any(sum(length > 1 for length in shape) > 1 for shape in shapes)

    def _check_operands(self, op: Op) -> None:
        if any(self.kind(value) is Kind.UPDATE for value in op.inputs):
            raise _after_update(op)
        if not self._cotangents.isdisjoint(op.inputs) and not is_cotangent(op):
            raise _after_update(op)

    def _reduce(self, op: Op, total: Value, reduction: str) -> None:
        if not self._graph.sizes[total]:
            self._kinds[total] = Kind.SAME
            return
        self.reductions[total] = reduction
        if self._is_body and reduction != SUM:
            raise _inside_a_loop(op)
        if total not in self.flow.fed_back:
            self._kinds[total] = Kind.SHARE
        elif total not in self._from_network:
            if self._is_body:
                raise _inside_a_loop(op)
            self._kinds[total] = Kind.COUNT
        elif reduction == SUM and self._is_statistic(op, total):
            self._kinds[total] = Kind.STATISTIC
        else:
            error = _after_update(op) if is_cotangent(op) else self._not_in_one_pass(op, total)
            if op in self.flow.loops:
                error.loop, error.output = op, total
            raise error

    def _is_statistic(self, op: Op, total: Value) -> bool:
        if is_cotangent(op):
            self._cotangents.add(total)
            return bool(self.statistics)
        # What `jax.checkpoint` repeats may stop short of applying it.
        name = op.line, self._graph.avals[total].shape
        if (is_backward(op) and name in self.statistics) or is_batch_norm(self.flow, total):
            self.statistics.add(name)
            return True
        return False

    def _kind_after(self, op: Op) -> Kind:
        kinds = list(map(self.kind, op.operands))
        kind = max(kinds)
        if kind is Kind.SHARE:
            return self._kind_after_shares(op, kinds)
        if kind not in (Kind.SAME, Kind.STATISTIC):
            return kind
        if self._is_body and kind is Kind.STATISTIC and Kind.COUNT in kinds:
            # The statistic needs its microbatch's own count, which the body isn't given.
            raise _inside_a_loop(op)
        if not self.flow.fed_back.isdisjoint(op.outputs):
            self._follow_cotangents(op)
            return kind
        has_mean = all(jnp.issubdtype(self._graph.avals[v].dtype, np.inexact) for v in op.outputs)
        stays = is_differentiated(op) and not op.has_effects and (has_mean or kind is Kind.SAME)
        return kind if stays or self._is_body else Kind.UPDATE

    def _follow_cotangents(self, op: Op) -> None:
        """A sum that goes back into the backward pass in any other way is no statistic's."""
        terms = [
            n for n, x in enumerate(op.operands) if isinstance(x, Value) and x in self._cotangents
        ]
        if terms:
            if not is_cotangent(op) or not summands(self._graph, op, terms):
                raise _after_update(op)
            self._cotangents.update(op.outputs)

    def _kind_after_shares(self, op: Op, kinds: list[Kind]) -> Kind:
        """The backward pass goes on with shares as far as it can, since a later value is often
        smaller, and the gradient of a shared weight is a sum of many."""
        terms = [number for number, kind in enumerate(kinds) if kind is Kind.SHARE]
        are_sums = all(self.reductions.get(value, SUM) == SUM for value in op.inputs)
        together = summands(self._graph, op, terms) if are_sums else None
        if self._is_body:
            if not together or not self.flow.fed_back.isdisjoint(op.outputs):
                raise _inside_a_loop(op)
        elif not together or len(together) > len(terms) or not is_cotangent(op):
            return Kind.UPDATE
        self.summands[op] = together
        return Kind.SHARE

    def _enter(self, own: LoopFlow) -> None:
        op = own.loop.op
        with inside(op):
            self._check_operands(op)
            if any(
                self.reductions.get(v, SUM) != SUM and self.kind(v) is Kind.SHARE for v in op.inputs
            ):
                raise _inside_a_loop(op)
            self.bodies[op], outputs = self._fixed_point(own)
        for number, output in enumerate(op.outputs):
            if outputs[number] is Kind.SHARE:
                self._reduce(op, output, SUM)
            elif not own.outputs[number]:
                self._kinds[output] = max(outputs[number], Kind.SAME)

    def _fixed_point(self, own: LoopFlow) -> "tuple[list[Sums], list[Kind]]":
        loop = own.loop
        kinds = list(map(self.kind, loop.op.operands))
        from_network = [isinstance(x, Value) and x in self._from_network for x in loop.op.operands]
        while True:
            before = list(kinds), list(from_network)
            bodies, outputs = [], [Kind.CONSTANT] * len(loop.op.outputs)
            for body, flow in zip(loop.bodies, own.flows, strict=True):
                given = {v: kinds[number] for v, number in enumerate(body.operands)}
                if any(kind is Kind.SHARE and v in flow.fed_back for v, kind in given.items()):
                    raise _inside_a_loop(loop.op)
                heavy = [v for v, number in enumerate(body.operands) if from_network[number]]
                given = {v: kind for v, kind in given.items() if kind is not Kind.CONSTANT}
                bodies.append(Sums(flow, heavy, given, self.statistics))
                if not body.is_predicate:
                    outputs = list(map(max, outputs, map(bodies[-1].kind, body.graph.results)))
            for output, operand in enumerate(loop.carried):
                kinds[operand] = outputs[output] = max(kinds[operand], outputs[output])
                result = loop.bodies[-1].graph.results[output]
                from_network[operand] |= result in bodies[-1]._from_network
            if before == (kinds, from_network):
                per_example = zip(own.outputs, outputs, strict=True)
                return bodies, [Kind.CONSTANT if axis else kind for axis, kind in per_example]

    def _add_up_shared_weights_once(self) -> None:
        """Otherwise a tied embedding's gradient would cross all stages with each microbatch."""
        for op in [op for op in self.summands if op.name == "add_any"]:
            if all(map(self.is_update, self.flow.readers[op.outputs[0]])):
                self._kinds[op.outputs[0]] = Kind.UPDATE
                del self.summands[op]

    def _not_in_one_pass(self, op: Op, total: Value) -> UnsplittableError:
        user, waiting = None, [total]
        while waiting and not user:
            value = waiting.pop(0)
            for reader in self.flow.readers[value]:
                terms = [
                    n for n, x in enumerate(reader.operands) if isinstance(x, Value) and x == value
                ]
                if self.flow.reads_examples(reader) or not summands(self._graph, reader, terms):
                    user = user or reader
                waiting += reader.outputs
        return UnsplittableError.because(
            f"the {op.describe()} takes in the whole batch's outputs, and through the "
            f"{(user or op).describe()} each example's work or gradient depends on it",
            "Make the loss a sum over the examples, divided at most by a count that doesn't need "
            f"the network. {USE_A_MESH}",
        )


def _after_update(op: Op) -> UnsplittableError:
    return UnsplittableError.because(
        f"at the {op.describe()}, the examples' work depends on an earlier update, or on a "
        "gradient of the whole batch",
        "Make a step of each gradient and its update.",
    )


def _inside_a_loop(op: Op) -> UnsplittableError:
    return UnsplittableError.because(
        f"the {op.describe()} needs a figure of the whole batch inside a long loop",
        "Work it out before the loop, or after it.",
    )
