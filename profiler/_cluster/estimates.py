"""Asks `fit`'s cost model about the probe, and scales its answers to other microbatches."""

from collections.abc import Sequence

from .._ir import Candidate, Graph, Group, Hardware, bodies_of
from .._passes import Planner, estimate_costs
from .trace import TrainingStep


def estimate_as_written(graph: Graph, groups: Sequence[Group], hardware: Hardware) -> Candidate:
    """The costs of these groups with nothing recomputed or offloaded, inside loops too."""
    planner = Planner(hardware, "none", host_bytes=0)
    bodies = {op: list(map(planner.unchanged, bodies_of(op))) for op in graph.ops if bodies_of(op)}
    return Candidate(graph, groups, estimate_costs(graph, groups, hardware, bodies), 0, bodies)


def fixed_seconds(step: TrainingStep, estimated: Candidate, group: Group) -> float:
    """The part of a group's time that is the same for any microbatch: launches and weights."""
    graph, costs, accessed = estimated.graph, estimated.costs, group.reads + group.writes
    seconds, hardware = costs.seconds[group], costs.hardware
    weights = [value for value in accessed if not step.grows(graph, value)]
    if len(weights) == len(accessed):
        return seconds
    fixed_inside = seconds_inside = 0.0
    for body in estimated.bodies.get(group.ops[-1], ()):
        for inner, inner_seconds in body.costs.seconds.items():
            fixed_inside += fixed_seconds(step, body, inner)
            seconds_inside += inner_seconds
    if seconds_inside:
        return seconds * fixed_inside / seconds_inside
    reading = graph.bytes_of(weights) / hardware.bytes_per_second
    return min(seconds, hardware.kernel_seconds + reading)
