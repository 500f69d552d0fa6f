"""The forms of a step that the planner chooses among: with loops opened, and operations split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from .._ir import Graph, Hardware, Stage, edge_bytes, memory_profile, tensors_of
from .._passes import group_into_nodes, open_branches, order_for_memory
from .._passes.tile import split
from ._loops import open_loops

_PIECES_IN_ROOM = (2, 4, 8, 16, 32, 64)
_LEAST_SHRINKING = 0.87
# With pieces this much smaller than the largest node, that node is one that can't be split.
_PIECES_IN_NODE = 12
# A refusal waits for the least budget, and so for all of its stages to compile.
_MOST_MORE_NODES = 1000
# Smaller pieces than this share of the arguments on the device would hardly lower the least budget.
_PIECES_IN_GIVEN = 64


@dataclass(frozen=True, eq=False)
class Prepared:
    resident: Graph
    """With nothing streamed: nodes are the same whatever is."""
    nodes: Sequence[Stage]
    graph: Graph
    """With all streamed that can be."""
    kept_bytes: int
    """What it is given beside the step's own arguments."""
    opened_for: int = 0
    piece_bytes: int = 0

    @cached_property
    def least_room(self) -> int:
        """Without workspaces."""
        return self.kept_bytes + max(edge_bytes(self.graph, node) for node in self.nodes)

    @cached_property
    def unmanaged_peak(self) -> tuple[int, int]:
        """The most bytes live beside the arguments if nothing is evicted, and the large values."""
        graph = self.resident
        profile = memory_profile(graph, self.nodes, dict.fromkeys(self.nodes, 0))
        turn = profile.argmax()
        live = (t for t in tensors_of(graph, self.nodes) if t.first <= turn <= t.last)
        return int(profile[turn]), sum(not graph.is_small(tensor.value) for tensor in live)


class Preparer:
    def __init__(self, graph: Graph, hardware: Hardware) -> None:
        self._graph, self._least_piece_bytes = graph, hardware.least_piece_bytes
        self._grouped = lru_cache(4)(self._group)

    def prepare(self, room: int, piece_bytes: int = 0) -> Prepared:
        pieces = piece_bytes and split(
            open_branches(open_loops(self._graph, room, piece_bytes), piece_bytes), piece_bytes
        )
        graph, piece_bytes = (pieces, piece_bytes) if pieces else (open_loops(self._graph, room), 0)
        return replace(self._grouped(graph), opened_for=room, piece_bytes=piece_bytes)

    def finer_and_finer(self, room: int) -> Iterator[Prepared]:
        sizes = (max(room // count, self._least_piece_bytes) for count in _PIECES_IN_ROOM)
        last = self.prepare(room)
        for piece_bytes in dict.fromkeys(sizes):
            if not (prepared := self.prepare(room, piece_bytes)).piece_bytes:
                return
            if len(prepared.graph.ops) != len(last.graph.ops):
                yield (last := prepared)

    def finest(self) -> Prepared | None:
        """Splits finer while that lowers the least budget by much. None if it never does."""
        best = whole = self.prepare(0)
        given = self._graph.given_bytes
        least = max(self._least_piece_bytes, given // _PIECES_IN_GIVEN)
        piece_bytes = whole.least_room
        while piece_bytes > least and piece_bytes * _PIECES_IN_NODE > best.least_room:
            piece_bytes = max(least, piece_bytes // 2)
            prepared = self.prepare(0, piece_bytes)
            if (
                not prepared.piece_bytes
                or len(prepared.nodes) > len(whole.nodes) + _MOST_MORE_NODES
            ):
                break
            if given + prepared.least_room <= _LEAST_SHRINKING * (given + best.least_room):
                best = prepared
        return None if best is whole else best

    def _group(self, graph: Graph) -> Prepared:
        resident, nodes = group_into_nodes(replace(graph, streamed=frozenset()))
        streamed = replace(resident, streamed=graph.streamed)
        kept_bytes = streamed.given_bytes - self._graph.given_bytes
        return Prepared(resident, order_for_memory(resident, nodes), streamed, kept_bytes)
