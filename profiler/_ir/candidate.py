"""A candidate memory plan: a graph's schedule, with all that is known before it is compiled."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .costs import Costs, duration, memory_profile
from .graph import Graph, Op, Saving, Value
from .loops import iterations_of
from .primitives import CONVOLUTION
from .schedule import Action, Copy, Group, Move, Schedule, tensors_of
from .stateful import TRANSFER

Fate = Literal["kept", "dropped", "recomputed", "offloaded", "prefetched"]

FATE_SCOPE = "shoehorn_"
"""The prefix of the named scopes that tell the profiler each buffer's fate."""


@dataclass(frozen=True, eq=False)
class Candidate:
    graph: Graph
    schedule: Schedule
    costs: Costs
    free_bytes: int
    """The memory that the schedule may use, on top of the graph's given bytes."""
    bodies: Mapping[Op, Sequence["Candidate"]] = field(default_factory=dict)
    """The plans for the bodies of its loops and branches."""
    is_unchanged: bool = False
    """Whether it is the program as it was written, in whatever order XLA likes."""

    @cached_property
    def profile(self) -> NDArray[np.int64]:
        """The bytes live during each action, without the given bytes."""
        return memory_profile(self.graph, self.schedule, self.costs.workspaces)

    @property
    def peak_bytes(self) -> int:
        return int(self.profile.max(initial=0))

    @property
    def need_bytes(self) -> int:
        return self.graph.given_bytes + self.peak_bytes

    @cached_property
    def seconds(self) -> float:
        return duration(self.graph, self.schedule, self.costs)

    @cached_property
    def savings(self) -> list[Saving]:
        """All that the plan recomputes, offloads, tiles or fuses. A body counts for one
        iteration."""
        graph, savings, offloaded = self.graph, list(self.graph.savings), set()
        makers: dict[Value, Group] = {}
        for tensor in tensors_of(graph, self.schedule):
            action, size = self.schedule[tensor.first], graph.sizes[tensor.value]
            if isinstance(action, Copy):
                if tensor.value not in offloaded and graph.is_temporary(tensor.value):
                    savings.append(Saving("offload", size, makers[tensor.value].main))
                offloaded.add(tensor.value)
            elif tensor.earlier:
                # A group's operations count once per run, and a value's bytes only once.
                ops = len(action.ops) if tensor.value == action.writes[0] else 0
                size = size if tensor.earlier.earlier is None else 0
                savings.append(Saving("recompute", size, action.main, ops))
            else:
                makers[tensor.value] = action
        for bodies in self.bodies.values():
            savings += [saving for body in bodies for saving in body.savings]
        return savings

    @property
    def offloaded_bytes(self) -> int:
        """Streamed arguments don't count."""
        return sum(saving.size for saving in self.savings if saving.how == "offload")

    @cached_property
    def host_bytes(self) -> int:
        """The most offloaded bytes that are on the host at once."""
        graph, schedule = self.graph, self.schedule
        copies = {at: action for at, action in enumerate(schedule) if isinstance(action, Copy)}
        last = {copy.value: at for at, copy in copies.items()}
        held = peak = 0
        for at, copy in copies.items():
            if graph.is_temporary(copy.value):
                held += graph.sizes[copy.value] * (copy.move is Move.OFFLOAD)
                peak = max(peak, held)
                held -= graph.sizes[copy.value] * (at == last[copy.value])
        in_scans = sum(saving.size for saving in graph.savings if saving.how == "offload")
        in_bodies = sum(body.host_bytes for bodies in self.bodies.values() for body in bodies)
        return peak + in_scans + in_bodies

    def transferred_bytes(self, move: Move) -> int:
        """The bytes copied in one direction between host and device, in all loop iterations."""
        graph, size = self.graph, 0.0
        for action in self.schedule:
            if isinstance(action, Copy):
                crosses = action.move is move and action.value not in graph.local_slices
                size += graph.sizes[action.value] * crosses
            elif (op := action.ops[-1]) in self.bodies:
                size += iterations_of(op) * max(
                    body.transferred_bytes(move) for body in self.bodies[op]
                )
            elif op.equation and op.name == TRANSFER and op.equation.params["move"] is move:
                size += graph.sizes[op.outputs[1]]
        return int(size)

    @cached_property
    def fates(self) -> dict[tuple[int, Value], Fate]:
        """The fate of each tensor, by the position that writes it and its value."""
        schedule, tensors = self.schedule, tensors_of(self.graph, self.schedule)
        copied = {a.value for a in schedule if isinstance(a, Copy)} - self.graph.local_slices
        remade = {id(tensor.earlier) for tensor in tensors}
        fates: dict[tuple[int, Value], Fate] = {}
        for tensor in tensors:
            key = tensor.first, tensor.value
            if isinstance(schedule[tensor.first], Copy):
                fates[key] = "prefetched" if tensor.value in copied else "kept"
            elif tensor.earlier:
                fates[key] = "recomputed"
            elif tensor.value in copied:
                fates[key] = "offloaded"
            else:
                fates[key] = "dropped" if id(tensor) in remade else "kept"
        return fates

    @property
    def digest(self) -> int:
        """A hash of the schedule, which is the same in any process that makes this plan."""
        edges = [(action.reads, action.writes) for _, action in self.actions()]
        return zlib.crc32(repr(edges).encode())

    @cached_property
    def convolves(self) -> bool:
        return any(group.main.name == CONVOLUTION for _, group in self.groups())

    def actions(self) -> Iterator[tuple[Graph, Action]]:
        """Each action with its graph, also inside the bodies."""
        for action in self.schedule:
            yield self.graph, action
        for bodies in self.bodies.values():
            for body in bodies:
                yield from body.actions()

    def groups(self) -> Iterator[tuple[Graph, Group]]:
        return ((graph, action) for graph, action in self.actions() if isinstance(action, Group))
