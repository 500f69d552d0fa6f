"""A schedule for a graph, with all that is known about it before it is compiled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .costs import Costs, duration, memory_profile
from .graph import Graph, Op, Saving, Value
from .schedule import Copy, Schedule, Stage, tensors_of


@dataclass(frozen=True, eq=False)
class Candidate:
    graph: Graph
    schedule: Schedule
    costs: Costs
    free_bytes: int
    """What it may hold beside the graph's given bytes."""
    bodies: Mapping[Op, Sequence["Candidate"]] = field(default_factory=dict)
    """Of the loops and branches."""
    is_unchanged: bool = False
    """Whether it is the program as it was written, in whatever order XLA likes."""

    @cached_property
    def profile(self) -> NDArray[np.int64]:
        return memory_profile(self.graph, self.schedule, self.costs.workspaces)

    @property
    def peak_bytes(self) -> int:
        """Beside the given ones."""
        return int(self.profile.max(initial=0))

    @cached_property
    def seconds(self) -> float:
        return duration(self.graph, self.schedule, self.costs)

    @cached_property
    def savings(self) -> list[Saving]:
        """With those in the bodies, for one iteration."""
        graph, savings, offloaded = self.graph, list(self.graph.savings), set()
        makers: dict[Value, Stage] = {}
        for tensor in tensors_of(graph, self.schedule):
            action, size = self.schedule[tensor.first], graph.sizes[tensor.value]
            if isinstance(action, Copy):
                if tensor.value not in offloaded:
                    savings.append(Saving("offload", size, makers[tensor.value].main))
                offloaded.add(tensor.value)
            elif tensor.earlier:
                ops = len(action.ops) * (tensor.value == action.writes[0])
                size *= tensor.earlier.earlier is None
                savings.append(Saving("recompute", size, action.main, ops))
            else:
                makers[tensor.value] = action
        for bodies in self.bodies.values():
            savings += [saving for body in bodies for saving in body.savings]
        return savings

    @property
    def offloaded_bytes(self) -> int:
        return sum(saving.size for saving in self.savings if saving.how == "offload")

    def groups(self) -> Iterator[tuple[Graph, Stage]]:
        """Each that runs, also in the bodies."""
        for action in self.schedule:
            if isinstance(action, Stage):
                yield self.graph, action
        for bodies in self.bodies.values():
            for body in bodies:
                yield from body.groups()
