"""Gives each convolution the fastest algorithm whose workspace fits what is free where it runs.

This is SuperNeurons' dynamic workspace. Evictions are chosen as if each took a lean algorithm, and
whatever memory they leave is then spent on faster ones.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._ir import (
    CONVOLUTION,
    Action,
    Costs,
    Graph,
    Group,
    Op,
    Schedule,
    Value,
    has_own_kernel,
    memory_profile,
)

_MOST_SLOWDOWN = 3
_SLOWDOWN_PER_ALGORITHM = 1.5


class Kernel(NamedTuple):
    """One algorithm of an operation, compiled alone."""

    workspace: int
    seconds: float | None = None


Kernels = Mapping[Hashable, Sequence[Kernel]]
"""For each `kernel_key`, its algorithms, the fastest first."""


@dataclass(frozen=True)
class Algorithms:
    costs: Costs
    """The costs of the groups and of all their variants."""
    variants: Mapping[Group, Sequence[Group]]
    """A variant is a group with one algorithm. Each maps to all of its group's, fastest first."""

    def starting_points(self, groups: Sequence[Group]) -> list[list[Group]]:
        """The groups with their fastest algorithms, with lean ones that aren't much slower, and
        with the leanest."""

        def leanest(group: Group, slowdown: float) -> Group:
            variants, seconds = self.variants.get(group, [group]), self.costs.seconds
            quick = (
                variant
                for variant in variants
                if seconds[variant] <= slowdown * seconds[variants[0]]
            )
            return min(quick, key=self.costs.workspaces.__getitem__, default=group)

        if not self.variants:
            return [list(groups)]
        points = (tuple(leanest(n, most) for n in groups) for most in (1, _MOST_SLOWDOWN, 1e9))
        return list(map(list, dict.fromkeys(points)))

    def fastest_that_fit(self, graph: Graph, schedule: Schedule, free_bytes: int) -> list[Action]:
        actions, workspaces = list(schedule), self.costs.workspaces
        if self.variants:
            free = free_bytes - memory_profile(graph, schedule, workspaces)
            for position, group in enumerate(schedule):
                if isinstance(group, Group) and group in self.variants:
                    most = workspaces[group] + max(0, free[position])
                    actions[position] = next(
                        f for f in self.variants[group] if workspaces[f] <= most
                    )
        return actions


def kernel_key(graph: Graph, op: Op) -> Hashable:
    """Operations that agree in this have the same algorithms."""
    assert op.equation
    avals = (
        graph.aval_of(x) if not isinstance(x, Value) else graph.sharded_aval(x) for x in op.operands
    )
    return op.name, tuple(avals), repr(op.equation.params)


def with_algorithms(graph: Graph, costs: Costs, known: Kernels) -> Algorithms:
    """Adds the workspaces and times of library kernels: measured if `known`, or else guessed."""
    variants: dict[Group, Sequence[Group]] = {}
    seconds, workspaces = dict(costs.seconds), dict(costs.workspaces)
    for group in costs.seconds:
        if not has_own_kernel(op := group.ops[-1]):
            continue
        kernels = known.get(kernel_key(graph, op)) if known else None
        alternatives = [
            group,
            *(replace(group, algorithm=algorithm) for algorithm in range(1, len(kernels or ()))),
        ]
        time = costs.seconds[group] / _SLOWDOWN_PER_ALGORITHM
        for variant, kernel in zip(
            alternatives, kernels or [_guessed(graph, op, costs)], strict=True
        ):
            seconds[variant] = time = kernel.seconds or time * _SLOWDOWN_PER_ALGORITHM
            workspaces[variant] = costs.workspaces[group] + kernel.workspace
        if len(alternatives) > 1:
            variants |= dict.fromkeys(alternatives, alternatives)
    return Algorithms(replace(costs, seconds=seconds, workspaces=workspaces), variants)


def _guessed(graph: Graph, op: Op, costs: Costs) -> Kernel:
    """The likely workspace of a kernel that hasn't been measured."""
    if op.name == "ragged_dot_general":
        # Unless XLA has a kernel for it, it masks a copy of the ragged operands for each group.
        are_both_ragged = graph.aval_of(op.operands[1]).ndim < graph.avals[op.outputs[0]].ndim
        ragged = op.inputs[: 2 if are_both_ragged else 1]
        return Kernel(graph.aval_of(op.operands[2]).shape[-1] * graph.bytes_of(ragged))
    if op.name.startswith("dot_product_attention_bwd"):
        # cuDNN sums the queries' gradient in float32, and stores the keys' for each query head.
        query, key = (graph.sizes[value] for value in op.inputs[:2])
        return Kernel(2 * query + 2 * query * (key < query))
    # A convolution may need a second copy of its largest operand, in another layout.
    largest = max((graph.sizes[value] for value in op.inputs), default=0)
    return Kernel(
        int(min(largest, costs.hardware.usual_workspace_bytes)) * (op.name == CONVOLUTION)
    )
