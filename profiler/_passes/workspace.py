"""Gives each convolution the fastest algorithm whose workspace fits what is free where it runs.

This is SuperNeurons' dynamic workspace. Evictions are chosen as if each took a lean algorithm, and
whatever room they leave is then spent on faster ones.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from .._ir import (
    CONVOLUTION,
    Action,
    Costs,
    Graph,
    Meter,
    Op,
    Schedule,
    Stage,
    Value,
    memory_profile,
)

# A smaller workspace isn't worth the time that it takes to try the algorithms again.
_WORKSPACES_IN_ROOM = 8
_MOST_SLOWDOWN = 3
_SLOWDOWN_PER_PICK = 1.5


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


def convolution_key(graph: Graph, op: Op) -> Hashable:
    """Convolutions that agree in this have the same algorithms."""
    assert op.equation
    forms = (graph.aval_of(x) if not isinstance(x, Value) else graph.form(x) for x in op.operands)
    return tuple(forms), repr(op.equation.params)


def with_algorithms(
    graph: Graph, costs: Costs, known: Mapping[Hashable, Sequence[int]]
) -> Algorithms:
    """`known` has the workspaces of a convolution's algorithms, the fastest first. Any other is
    taken to need a second copy of its largest operand, in another layout."""
    forms: dict[Stage, Sequence[Stage]] = {}
    seconds, workspaces = dict(costs.seconds), dict(costs.workspaces)
    for group in costs.seconds:
        if (op := group.ops[-1]).name != CONVOLUTION:
            continue
        guess = max((graph.sizes[value] for value in op.inputs), default=0)
        workspaces[group], *leaner = known.get(convolution_key(graph, op), [guess])
        others = [replace(group, picks=((op, pick + 1),)) for pick in range(len(leaner))]
        for pick, form in enumerate(others):
            seconds[form] = seconds[group] * _SLOWDOWN_PER_PICK ** (pick + 1)
            workspaces[form] = leaner[pick]
        forms |= dict.fromkeys([group, *others] if others else [], (group, *others))
    return Algorithms(replace(costs, seconds=seconds, workspaces=workspaces), forms)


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
