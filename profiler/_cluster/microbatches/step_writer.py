"""Writes the graph of one microbatch, with the totals that its counts and its update read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..._ir import Graph, Op, Operand, Value
from .axes import SUM
from .sums import Kind, Sums
from .writer import Writer

SAME = "same"
"""Stands for a total's reduction where every microbatch has the same value."""


@dataclass(frozen=True, eq=False)
class Microbatch:
    graph: Graph
    """Its last argument is the microbatch's number."""
    totals: Mapping[Value, str]
    """What the update reads, with the reduction of each. A copy of one share makes it."""
    counts: Mapping[Value, str]
    """The totals that have to be known before the microbatches start."""


def write_microbatch(sums: Sums, size: int, parts: int) -> Microbatch:
    graph = sums.flow.graph
    writer = _StepWriter(sums, size, parts, graph.arguments[-1])
    writer.write()
    results = tuple(map(writer.result, graph.results))
    graph = writer.finish(replace(graph, results=results, returned=results))
    made = {value for op in graph.ops for value in op.outputs}
    totals, counts = (
        {v: own[v] for v in own if v in made} for own in (writer.totals, writer.counts)
    )
    return Microbatch(graph, totals, counts)


class _StepWriter(Writer):
    def __init__(self, sums: Sums, size: int, parts: int, number: Value) -> None:
        super().__init__(sums, size, parts, number)
        self.totals: dict[Value, str] = {}
        self.counts: dict[Value, str] = {}
        self._wholes: dict[Operand, Value] = {}
        """What the update reads in place of a value that each microbatch has."""
        self._own_counts: dict[Operand, Operand] = {}
        """What a statistic reads in place of a count."""
        updates = filter(sums.is_update, self._old.ops)
        self._read_whole = {v for op in updates for v in op.inputs}.union(self._old.results)

    def result(self, value: Value) -> Value:
        return self._wholes.get(value, value)

    def _after(self, op: Op) -> None:
        """A total is added to as soon as its share is made."""
        for value in filter(self._read_whole.__contains__, op.outputs):
            if not Kind.COUNT < (kind := self._sums.kind(value)) < Kind.UPDATE:
                continue
            if kind is Kind.SAME:
                total = self._total(op, value, SAME, self.totals)
            else:
                reduction = self._sums.reductions.get(value, SUM)
                total = self._total(op, self._share(op, value), reduction, self.totals)
            whole = self._builder.new_value(self._old.avals[value])
            self._wholes[value] = self._define(op, whole, total)

    def _write_whole(self, op: Op) -> None:
        kind = max(map(self._sums.kind, op.outputs), default=Kind.CONSTANT)
        if self._sums.is_update(op):
            self._add(_reading(op, self._wholes))
        elif kind is Kind.STATISTIC:
            self._add(_reading(op, self._own_counts))
        else:
            self._add(op)
        if kind is Kind.COUNT and self._sums.statistics and not op.has_effects:
            outputs = tuple(map(self._fresh, op.outputs))
            self._add(replace(_reading(op, self._own_counts), outputs=outputs))
            self._own_counts |= zip(op.outputs, outputs, strict=True)

    def _reduce(self, op: Op, value: Value, share: Operand) -> None:
        if self._sums.kind(value) is not Kind.COUNT:
            super()._reduce(op, value, share)
            return
        reduction = self._sums.reductions[value]
        share = self._typed(op, share, self._share_aval(value).dtype)
        self._define(op, value, self._total(op, share, reduction, self.counts))
        if self._sums.statistics:
            own = self._extrapolated(op, share) if reduction == SUM else share
            self._own_counts[value] = self._define(op, self._fresh(value), own)

    def _total(self, op: Op, share: Operand, reduction: str, totals: dict[Value, str]) -> Value:
        total = self._define(op, self._builder.new_value(self._builder.aval_of(share)), share)
        totals[total] = reduction
        return total


def _reading(op: Op, others: Mapping[Operand, Operand]) -> Op:
    operands = (others.get(x, x) if isinstance(x, Value) else x for x in op.operands)
    return replace(op, operands=tuple(operands))
