"""Cuts the arrays that an unrolled scan ran over into their rows, with all the work on them.

Stacked weights, their gradients and their optimiser's state are then streamed a layer at a time,
as if the layers had been written in a Python loop.
"""

from collections.abc import Set

from ..._ir import Graph, Value
from .axes import Chain, CutSearch, Division
from .unroll import with_cuts


def slice_into_rows(graph: Graph, stacks: Set[Value], least_bytes: int) -> Graph:
    """Arrays of up to `least_bytes` stay whole."""
    return with_cuts(graph, _RowSearch(graph, stacks, least_bytes).cuts())


class _RowSearch(CutSearch):
    def __init__(self, graph: Graph, stacks: Set[Value], least_bytes: int) -> None:
        super().__init__(graph, least_bytes, least_bytes)
        self._stacks = stacks
        lengths = {graph.avals[stack].shape[0] for stack in stacks}
        self._large = {v for v in self._large if not lengths.isdisjoint(graph.avals[v].shape)}
        self._followed = {v for v in self._followed if not lengths.isdisjoint(graph.avals[v].shape)}

    def _best_chain(self, seed: Value) -> Chain | None:
        return self._follow(seed, 0) if seed in self._stacks else None

    def _division(self, chain: Chain) -> Division:
        seed = next(iter(chain.axes))
        return Division(self._graph.avals[seed].shape[0])
