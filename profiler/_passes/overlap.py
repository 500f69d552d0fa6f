"""Starts each copy early and waits for it late, so that it runs beside the computation.

A tensor holds its device memory until its offload has ended, and again from the start of its
prefetch. So a copy is hidden only as far as memory is free.
"""

from collections import defaultdict

import numpy as np

from .. import _jax
from .._ir import (
    Action,
    Copy,
    Costs,
    Graph,
    Group,
    Move,
    Op,
    Schedule,
    Tensor,
    Value,
    memory_profile,
    tensors_of,
)

_ENDS = {Move.OFFLOAD: Move.RELEASE, Move.PREFETCH: Move.AWAIT}


def overlap_copies(graph: Graph, schedule: Schedule, costs: Costs, free_bytes: int) -> list[Action]:
    """Expands each bare prefetch into all four moves. A value is copied to the host only once."""
    if not graph.stored and not any(isinstance(action, Copy) for action in schedule):
        return list(schedule)
    tensors = tensors_of(graph, schedule)
    fetched = [tensor for tensor in tensors if isinstance(schedule[tensor.first], Copy)]
    free = free_bytes - memory_profile(graph, schedule, costs.workspaces)
    starts = np.cumsum([0, *(costs.seconds[a] if isinstance(a, Group) else 0 for a in schedule)])
    ahead_of: dict[int, list[Copy]] = defaultdict(list)

    def seconds(tensor: Tensor) -> float:
        # The margin is applied a second time, since it only costs memory that is free anyway.
        return costs.hardware.copy_margin * costs.hardware.copy_seconds(graph, tensor.value)

    def hold(tensor: Tensor, positions: range) -> int:
        """Reserves the tensor's memory at these positions until one lacks it. Returns how many."""
        size = graph.sizes[tensor.value]
        for count, position in enumerate(positions):
            if free[position] < size:
                return count
            free[position] -= size
        return len(positions)

    # Each tensor to offload, with the position at which it is first fetched back.
    sources: dict[Value, tuple[Tensor, int]] = {}
    for tensor in fetched:
        if tensor.earlier and tensor.value not in graph.streamed:
            sources.setdefault(tensor.value, (tensor.earlier, tensor.first))
    for tensor in tensors:
        if tensor.value in graph.stored:
            sources.setdefault(tensor.value, (tensor, len(schedule)))

    # Offloads start as soon as their values are made, one after another on their stream.
    stream, ends = 0.0, []
    for source, back in sorted(sources.values(), key=lambda pair: pair[0].first):
        stream = max(stream, starts[source.first + 1]) + seconds(source)
        ends.append((source, min(back, int(np.searchsorted(starts, stream)))))
        ahead_of[source.first + 1].append(Copy(Move.OFFLOAD, source.value))
    # When memory is short, the step had better wait for the copy that ends first.
    for source, end in reversed(ends):
        source.last += hold(source, range(source.last + 1, end))
        ahead_of[source.last + 1].append(Copy(Move.RELEASE, source.value))

    # Prefetches are planned backwards from their uses, and start as early as memory allows.
    stream, wanted = starts[-1], []
    for tensor in reversed(fetched):
        stream = min(stream, starts[tensor.first]) - seconds(tensor)
        wanted.append(int(np.searchsorted(starts, stream, "right")) - 1)
    position = 0
    for tensor, start in zip(fetched, reversed(wanted), strict=True):
        earliest = max(start, position, tensor.earlier.last + 1 if tensor.earlier else 0)
        position = tensor.first - hold(tensor, range(tensor.first - 1, earliest - 1, -1))
        ahead_of[position].append(Copy(Move.PREFETCH, tensor.value))

    actions: list[Action] = []
    for position, action in enumerate(schedule):
        actions += ahead_of[position]
        actions.append(Copy(Move.AWAIT, action.value) if isinstance(action, Copy) else action)
    return actions + ahead_of[len(schedule)]


def finish_before_callbacks(schedule: Schedule) -> list[Action]:
    """Ends all copies before each callback. One that raises ends the run, and XLA then frees the
    buffers that are still in flight."""
    actions: list[Action] = []
    in_flight: dict[Value, Move] = {}
    for action in schedule:
        if isinstance(action, Group):
            if in_flight and _may_raise(action.ops[-1]):
                actions += [Copy(end, value) for value, end in in_flight.items()]
                in_flight.clear()
        elif action.move in _ENDS:
            in_flight[action.value] = _ENDS[action.move]
        elif not in_flight.pop(action.value, None):
            continue
        actions.append(action)
    return actions


def _may_raise(op: Op) -> bool:
    equations = _jax.all_equations([op.equation] if op.equation else [])
    return any(equation.primitive.name.endswith("callback") for equation in equations)
