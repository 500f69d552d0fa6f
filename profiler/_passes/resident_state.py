"""Chooses the streamed state that stays on the device after all, because the budget allows."""

from collections import Counter
from collections.abc import Iterator, Set

from .._ir import Graph, Value

_KEPT_SHARES = (0.15, 0.3, 0.55, 0.75, 0.9)
"""The shares of the free bytes that state may take, each tried in turn."""


def kept_state(graph: Graph, free_bytes: int, fixed: Set[Value]) -> Iterator[frozenset[Value]]:
    """Ever larger sets of state to keep, but never all of it. The `fixed` arrays always stream."""
    readers = Counter(value for op in graph.ops for value in op.inputs)
    # What is read most often would be fetched most often.
    state = sorted(set(graph.state_on_host.values()) - fixed, key=lambda v: (-readers[v], v))
    found = []
    for share in _KEPT_SHARES:
        kept, left = set(), share * free_bytes
        for value in state:
            if graph.sizes[value] <= left:
                kept.add(value)
                left -= graph.sizes[value]
        if kept and graph.streamed - kept != graph.streamed & fixed:
            found.append(frozenset(kept))
    yield from dict.fromkeys(found)
