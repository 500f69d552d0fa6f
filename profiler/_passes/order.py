"""Orders the nodes so that values die young.

The program's own order is kept, with two exceptions. A node that frees as much as it takes runs as
soon as it can, which moves each parameter's update up to its gradient. Small work on the arguments
alone, such as a learning rate's schedule, runs just before its first use.
"""

from collections import defaultdict
from collections.abc import Sequence

from .._ir import Graph, Stage, Value


def order_for_memory(graph: Graph, nodes: Sequence[Stage]) -> list[Stage]:
    unread: dict[Value, set[Stage]] = defaultdict(set)
    for node in nodes:
        for value in node.reads:
            unread[value].add(node)
    needs = _dependencies(graph, nodes, unread)
    on_demand = _small_work_on_arguments(graph, nodes)
    position = {node: index for index, node in enumerate(nodes)}
    results = set(graph.results)

    waits_for = {node: needs[node] - on_demand for node in nodes}
    awaited_by: dict[Stage, list[Stage]] = defaultdict(list)
    for node in nodes:
        for need in waits_for[node]:
            awaited_by[need].append(node)

    def frees_what_it_takes(node: Stage) -> bool:
        if node in on_demand or node.ops[-1].has_effects or graph.given.issuperset(node.reads):
            return False
        # An argument that is overwritten early can't be recomputed from.
        if not node.ops[-1].equation and graph.is_small(node.writes[0]):
            return False
        dying = [v for v in node.reads if len(unread[v]) == 1 and v not in results]
        taken = sum(graph.new_bytes[value] for value in node.writes if not graph.is_small(value))
        return taken <= sum(graph.new_bytes[value] for value in dying)

    order: dict[Stage, None] = {}

    def emit(node: Stage) -> list[Stage]:
        """Returns the nodes that may have become worth running."""
        order[node] = None
        for value in node.reads:
            unread[value].remove(node)
        for later in awaited_by[node]:
            waits_for[later].remove(node)
        last_readers = [n for v in node.reads if len(unread[v]) == 1 for n in unread[v]]
        return awaited_by[node] + last_readers

    def with_its_small_work(node: Stage) -> list[Stage]:
        found, stack = {node}, [node]
        while stack:
            missing = {need for need in needs[stack.pop()] if need not in order} - found
            found |= missing
            stack += missing
        return sorted(found, key=position.__getitem__)

    for first in (*(node for node in nodes if node not in on_demand), *nodes):
        candidates = [first]
        while candidates:
            node = candidates.pop()
            if node in order or waits_for[node] or not (node is first or frees_what_it_takes(node)):
                continue
            woken = {later for due in with_its_small_work(node) for later in emit(due)}
            candidates += sorted(woken, key=position.__getitem__, reverse=True)
    return list(order)


def _dependencies(
    graph: Graph, nodes: Sequence[Stage], readers: dict[Value, set[Stage]]
) -> dict[Stage, set[Stage]]:
    """A node follows the makers of what it reads, and the readers of what it overwrites."""
    maker = {value: node for node in nodes for value in node.writes}
    needs = {node: {maker[value] for value in node.reads if value in maker} for node in nodes}
    for result, argument in graph.overwrites.items():
        needs[maker[result]] |= readers[argument] - {maker[result]}
    return needs


def _small_work_on_arguments(graph: Graph, nodes: Sequence[Stage]) -> set[Stage]:
    known, found = set(graph.given), set()
    for node in nodes:
        if (
            known.issuperset(node.reads)
            and not node.ops[-1].has_effects
            and all(graph.is_small(v) and v not in graph.overwrites for v in node.writes)
        ):
            known.update(node.writes)
            found.add(node)
    return found
