"""List scheduling: orders the fusion groups so that values are freed early.

The program's own order is kept, with two exceptions. A group that frees as much as it takes runs as
soon as it can, which moves each parameter's update up to its gradient. Small work on the arguments
alone, such as a learning rate's schedule, runs just before its first use.
"""

from collections import defaultdict
from collections.abc import Sequence

from .._ir import Graph, Group, Value


def order_for_memory(graph: Graph, groups: Sequence[Group]) -> list[Group]:
    unread: dict[Value, set[Group]] = defaultdict(set)
    for group in groups:
        for value in group.reads:
            unread[value].add(group)
    needs = _dependencies(graph, groups, unread)
    on_demand = _small_work_on_arguments(graph, groups)
    position = {group: index for index, group in enumerate(groups)}
    results = set(graph.results)

    waits_for = {group: needs[group] - on_demand for group in groups}
    awaited_by: dict[Group, list[Group]] = defaultdict(list)
    for group in groups:
        for need in waits_for[group]:
            awaited_by[need].append(group)

    def frees_what_it_takes(group: Group) -> bool:
        if group in on_demand or group.ops[-1].has_effects or graph.given.issuperset(group.reads):
            return False
        # An argument that is overwritten early can't be recomputed from.
        if not group.ops[-1].equation and graph.is_small(group.writes[0]):
            return False
        dying = [v for v in group.reads if len(unread[v]) == 1 and v not in results]
        taken = sum(graph.new_bytes[value] for value in group.writes if not graph.is_small(value))
        return taken <= sum(graph.new_bytes[value] for value in dying)

    order: dict[Group, None] = {}

    def append(group: Group) -> list[Group]:
        """Runs the group next. Returns the groups that may have become worth running."""
        order[group] = None
        for value in group.reads:
            unread[value].remove(group)
        for later in awaited_by[group]:
            waits_for[later].remove(group)
        last_readers = [n for v in group.reads if len(unread[v]) == 1 for n in unread[v]]
        return awaited_by[group] + last_readers

    def with_its_small_work(group: Group) -> list[Group]:
        found, stack = {group}, [group]
        while stack:
            missing = {need for need in needs[stack.pop()] if need not in order} - found
            found |= missing
            stack += missing
        return sorted(found, key=position.__getitem__)

    for first in (*(group for group in groups if group not in on_demand), *groups):
        candidates = [first]
        while candidates:
            group = candidates.pop()
            if (
                group in order
                or waits_for[group]
                or not (group is first or frees_what_it_takes(group))
            ):
                continue
            woken = {later for due in with_its_small_work(group) for later in append(due)}
            candidates += sorted(woken, key=position.__getitem__, reverse=True)
    return list(order)


def _dependencies(
    graph: Graph, groups: Sequence[Group], readers: dict[Value, set[Group]]
) -> dict[Group, set[Group]]:
    """A group follows the makers of what it reads, and the readers of what it overwrites."""
    maker = {value: group for group in groups for value in group.writes}
    needs = {group: {maker[value] for value in group.reads if value in maker} for group in groups}
    for result, argument in graph.aliases.items():
        needs[maker[result]] |= readers[argument] - {maker[result]}
    return needs


def _small_work_on_arguments(graph: Graph, groups: Sequence[Group]) -> set[Group]:
    known, found = set(graph.given), set()
    for group in groups:
        if (
            known.issuperset(group.reads)
            and not group.ops[-1].has_effects
            and all(graph.is_small(v) and v not in graph.aliases for v in group.writes)
        ):
            known.update(group.writes)
            found.add(group)
    return found
