"""Gives each convolution the fastest algorithm whose workspace fits what is free where it runs.

This is SuperNeurons' dynamic workspace. Evictions are chosen as if each took a lean algorithm, and
whatever room they leave is then spent on faster ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ._actions import Action, Schedule, Stage
from ._costs import Costs, Meter, memory_profile
from ._graph import Graph
from ._primitives import CONVOLUTION

# A smaller workspace isn't worth the time that it takes to try the algorithms again.
_WORKSPACES_IN_ROOM = 8
_MOST_SLOWDOWN = 3


@dataclass(frozen=True)
class Algorithms:
    costs: Costs
    """Of the nodes, and of their other forms."""
    forms: Mapping[Stage, Sequence[Stage]]
    """For every form of a node that has several: all of them, the fastest first."""

    def starting_points(self, nodes: Sequence[Stage]) -> list[list[Stage]]:
        """With the fastest forms, with lean ones that aren't much slower, and with the leanest."""

        def leanest(node: Stage, slowdown: float) -> Stage:
            forms, seconds = self.forms.get(node, [node]), self.costs.seconds
            quick = (form for form in forms if seconds[form] <= slowdown * seconds[forms[0]])
            return min(quick, key=self.costs.workspaces.__getitem__, default=node)

        if not self.forms:
            return [list(nodes)]
        points = (tuple(leanest(n, most) for n in nodes) for most in (1, _MOST_SLOWDOWN, 1e9))
        return list(map(list, dict.fromkeys(points)))

    def fastest_that_fit(self, graph: Graph, schedule: Schedule, room: int) -> list[Action]:
        actions, workspaces = list(schedule), self.costs.workspaces
        if self.forms:
            free = room - memory_profile(graph, schedule, workspaces)
            for position, node in enumerate(schedule):
                if isinstance(node, Stage) and node in self.forms:
                    most = workspaces[node] + max(0, free[position])
                    actions[position] = next(f for f in self.forms[node] if workspaces[f] <= most)
        return actions


def find_algorithms(graph: Graph, costs: Costs, room: int, meter: Meter) -> Algorithms:
    forms: dict[Stage, Sequence[Stage]] = {}
    seconds, workspaces = dict(costs.seconds), dict(costs.workspaces)
    for node, workspace in costs.workspaces.items():
        if node.ops[-1].name == CONVOLUTION and workspace * _WORKSPACES_IN_ROOM > room:
            others = meter.with_leaner_algorithms(graph, node)
            workspaces |= meter.workspaces(graph, others, tuned=True)
            timed = meter.seconds(graph, others, tuned=True)
            # One that can't be timed is at any rate slower than the one before it.
            for before, form in zip([node, *others], others, strict=False):
                seconds[form] = max(timed.get(form, 2 * seconds[before]), 1.01 * seconds[before])
            forms |= dict.fromkeys([node, *others] if others else [], (node, *others))
    return Algorithms(replace(costs, seconds=seconds, workspaces=workspaces), forms)
