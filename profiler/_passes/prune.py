"""Cleans up after rematerialisation: keeps values that fit after all, and drops unread work."""

from collections import defaultdict
from collections.abc import Sequence

from .._ir import Action, Copy, Costs, Graph, Group, Tensor, Value, memory_profile, tensors_of


def last_chances_to_recompute(graph: Graph, groups: Sequence[Group]) -> dict[Value, int]:
    """For each large value, the last position at which it can be recomputed: before any donated
    argument that it comes from is overwritten."""
    donated, results, end = set(graph.aliases.values()), set(graph.results), len(groups)
    deadlines = {v: at for at, group in enumerate(groups) for v in group.reads if v in donated}
    for group in groups:
        once = not group.ops[-1].is_repeatable or not results.isdisjoint(group.writes)
        deadline = min((deadlines.get(value, end) for value in group.reads), default=end)
        for value in group.writes:
            if value not in results and not graph.is_small(value):
                deadlines[value] = -1 if once else deadline
    return deadlines


def keep_what_fits(
    graph: Graph, schedule: list[Action], costs: Costs, free_bytes: int
) -> list[Action]:
    """Undoes the evictions for which there is memory after all, the costliest per byte first."""

    def saving(position: int) -> float:
        action = schedule[position]
        if isinstance(action, Copy):
            return 1 / costs.hardware.copy_bytes_per_second
        return costs.seconds[action] / max(1, graph.bytes_of(t.value for t in remade[position]))

    while True:
        schedule = _without_unread(graph, schedule)
        profile = memory_profile(graph, schedule, costs.workspaces)
        remade: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in tensors_of(graph, schedule):
            if tensor.earlier and tensor.last > tensor.first:
                remade[tensor.first].append(tensor)
        needless, staying = set[int](), set[int]()
        for position in sorted(remade, key=saving, reverse=True):
            kept = [tensor.earlier for tensor in remade[position] if tensor.earlier]
            # Nothing is kept for an output that is unread so far, so its group has to stay.
            unread = {tensor.first for tensor in kept if tensor.last == tensor.first}
            if position in staying or not unread.isdisjoint(needless):
                continue
            gaps = [(profile[t.last + 1 : position], graph.sizes[t.value]) for t in kept]
            for gap, size in gaps:
                gap += size
            if all(gap.max(initial=0) <= free_bytes for gap, _ in gaps):
                needless.add(position)
                staying |= unread
            else:
                for gap, size in gaps:
                    gap -= size
        if not needless:
            return schedule
        schedule = [action for position, action in enumerate(schedule) if position not in needless]


def _without_unread(graph: Graph, schedule: Sequence[Action]) -> list[Action]:
    read, fetched, kept = set(graph.results), set[Value](), []
    for action in reversed(schedule):
        if isinstance(action, Copy):
            if action.value not in read:
                continue
            fetched.add(action.value)
        elif action.ops[-1].has_effects or any(v in read or v in fetched for v in action.writes):
            fetched.difference_update(action.writes)
        else:
            continue
        read.difference_update(action.writes)
        read.update(action.reads)
        kept.append(action)
    return kept[::-1]
