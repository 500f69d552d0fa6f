"""What stages and copies cost, and what a whole schedule then does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .graph import Graph, Value
from .primitives import work
from .schedule import Copy, Move, Schedule, Stage, live_bytes, tensors_of


@dataclass(frozen=True)
class Hardware:
    """Orders of magnitude, for what isn't measured."""

    flops_per_second: float
    bytes_per_second: float
    link_bytes_per_second: float
    launch_seconds: float
    """What one more stage, or one more copy, takes."""
    copy_drag: float
    """The share of a copy's time that the computation beside it loses."""
    tunes: bool
    """Whether XLA tries out algorithms as it compiles."""
    least_piece_bytes: int
    """The work on a smaller piece takes far less time than its launch."""
    kernel_seconds: float = 0
    """What one more kernel takes inside a program."""

    def link_seconds(self, graph: Graph, value: Value) -> float:
        return 0 if value in graph.local_parts else graph.sizes[value] / self.link_bytes_per_second

    def estimate(self, graph: Graph, stage: Stage) -> float:
        flops, moved = work_of(graph, stage)
        return moved / self.bytes_per_second + flops / self.flops_per_second


def work_of(graph: Graph, stage: Stage) -> tuple[float, float]:
    """The arithmetic and the bytes moved, on each device."""
    flops = moved = 0.0
    for op in stage.ops:
        if op.equation and any(own := work(op.equation)):
            share = graph.share_on_device(op)
            flops, moved = flops + share * own[0], moved + share * own[1]
    return flops, max(moved, graph.bytes_of(stage.reads + stage.writes))


HARDWARE = {
    # Copies take the cores that compute, and XLA fills a block with zeros before one can start.
    "cpu": Hardware(
        5e10, 5e9, 2e9, 1e-4, 1.25, tunes=False, least_piece_bytes=512 << 10, kernel_seconds=2e-6
    ),
    "gpu": Hardware(
        2e14, 2.5e12, 2.5e10, 4e-5, 0.02, tunes=True, least_piece_bytes=8 << 20, kernel_seconds=4e-6
    ),
}


class Meter(Protocol):
    """Compiles and times stages on the real device."""

    hardware: Hardware

    def workspaces(self, graph: Graph, stages: Sequence[Stage], *, tuned: bool) -> dict[Stage, int]:
        """The bytes that each holds while it runs, beside what it reads and writes."""

    def seconds(self, graph: Graph, stages: Sequence[Stage], *, tuned: bool) -> dict[Stage, float]:
        """Leaves out those that can't be tried."""

    def device_seconds(self, graph: Graph, nodes: Sequence[Stage]) -> dict[Stage, float]:
        """Without the time that it takes to launch one, which a stage pays only once."""

    def with_leaner_algorithms(self, graph: Graph, node: Stage) -> list[Stage]:
        """Other forms of a convolution's node, each with less workspace than the one before."""

    def link_bytes_per_second(self) -> float: ...

    def lower_tier_bytes(self) -> int: ...


@dataclass(frozen=True)
class Costs:
    hardware: Hardware
    seconds: Mapping[Stage, float]
    workspaces: Mapping[Stage, int]


def memory_profile(
    graph: Graph, schedule: Schedule, workspaces: Mapping[Stage, int]
) -> NDArray[np.int64]:
    """The bytes live during each action, beside the given ones."""
    working = [workspaces[action] if isinstance(action, Stage) else 0 for action in schedule]
    live = live_bytes(graph, tensors_of(graph, schedule), len(schedule))
    return live + np.array(working, np.int64)


def duration(graph: Graph, schedule: Schedule, costs: Costs) -> float:
    """Plays the schedule on one lane for computing and one for each direction of copy."""
    hardware, clock = costs.hardware, 0.0
    lanes = {Move.OFFLOAD: 0.0, Move.PREFETCH: 0.0}
    arrivals: dict[Value, float] = {}
    for action in schedule:
        if not isinstance(action, Copy):
            clock += costs.seconds[action]
        elif action.value in graph.local_parts:
            seconds = 2 * graph.sizes[action.value] / hardware.bytes_per_second
            clock += (hardware.launch_seconds + seconds) * (action.move in lanes)
        elif action.move in lanes:
            seconds = hardware.link_seconds(graph, action.value)
            arrivals[action.value] = lanes[action.move] = max(clock, lanes[action.move]) + seconds
            clock += hardware.launch_seconds + hardware.copy_drag * seconds
        else:
            clock = max(clock, arrivals[action.value])
    return clock
