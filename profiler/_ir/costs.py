"""The cost model: a device's rates, and a schedule's memory and time under them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph import Graph, Value
from .primitives import work
from .schedule import Copy, Group, Move, Schedule, live_bytes, tensors_of


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A device's rates, as large kernels achieve them, and its overheads."""

    flops_per_second: float
    """In float32."""
    narrow_speedup: float = 1
    """How much faster a product of 16 bits or fewer is."""
    bytes_per_second: float
    """The bandwidth of its memory."""
    copy_bytes_per_second: float
    """To or from the host, in each direction."""
    kernel_seconds: float
    """What one more kernel takes inside a program."""
    launch_seconds: float
    """What one more program, or one more copy, takes."""
    predicate_seconds: float = 0
    """What the host takes to learn whether a `while` goes on."""
    copy_drag: float
    """The share of a copy's time that the computation beside it loses."""
    copy_margin: float = 1
    """Copies are planned as if they took so many times as long, since XLA fuses more than the
    estimate of the kernels beside them knows. Streamed arrays have to move in any case."""
    least_tile_bytes: int
    """A smaller tile would spend most of its time on the launch."""
    finest_tile_bytes: int | None = None
    """Tiles go down to this size only for a step that would otherwise just miss its budget."""
    product_workspace_bytes: int = 0
    """The scratch memory of a matrix product."""
    usual_workspace_bytes: float = math.inf
    """Few convolutions need a larger workspace."""
    fuses_reductions: bool = True
    """Whether a reduction's kernel computes its cheap operands. XLA decides that case by case."""

    def copy_seconds(self, graph: Graph, value: Value) -> float:
        size = 0 if value in graph.local_slices else graph.sizes[value]
        margin = self.copy_margin if graph.is_temporary(value) else 1
        return margin * size / self.copy_bytes_per_second

    def overlapped(self, kernel_seconds: Any, copied_bytes: Any) -> Any:
        """The seconds that kernels take with a copy beside them. Both may be arrays."""
        copying = copied_bytes / self.copy_bytes_per_second
        return np.maximum(kernel_seconds + self.copy_drag * copying, copying)


def work_of(graph: Graph, group: Group) -> tuple[float, float]:
    """The group's FLOPs and the bytes that it reads and writes, on each device."""
    flops = moved = 0.0
    for op in group.ops:
        op_flops, op_bytes = work(op.equation) if op.equation else (0, 0)
        if op_flops or op_bytes:
            share = graph.share_on_device(op)
            flops, moved = flops + share * op_flops, moved + share * op_bytes
    return flops, max(moved, graph.bytes_of(group.reads + group.writes))


HARDWARE = {
    "cpu": Hardware(
        flops_per_second=1.5e11,
        bytes_per_second=2e10,
        copy_bytes_per_second=2e9,
        kernel_seconds=2e-6,
        launch_seconds=2e-5,
        copy_drag=1,  # A copy takes the core that computes.
        least_tile_bytes=512 << 10,
    ),
    # About an H100. `_fit/hardware.py` asks the real device for its rates.
    "gpu": Hardware(
        flops_per_second=3.5e14,
        narrow_speedup=2,
        bytes_per_second=2.9e12,
        copy_bytes_per_second=5e10,
        kernel_seconds=3e-6,
        launch_seconds=4e-5,
        predicate_seconds=2e-5,
        copy_drag=0.02,
        copy_margin=1.35,
        least_tile_bytes=8 << 20,
        finest_tile_bytes=2 << 20,
        product_workspace_bytes=32 << 20,  # cuBLAS's
        usual_workspace_bytes=16 << 20,
    ),
    # A guess at any other accelerator, between a laptop's GPU and a TPU. It is never copied from.
    "other": Hardware(
        flops_per_second=5e13,
        narrow_speedup=2,
        bytes_per_second=8e11,
        copy_bytes_per_second=1e10,
        kernel_seconds=3e-6,
        launch_seconds=4e-5,
        predicate_seconds=2e-5,
        copy_drag=0.02,
        least_tile_bytes=4 << 20,
    ),
}


@dataclass(frozen=True)
class Costs:
    """Each fusion group's time, and the bytes that it needs beside its operands and outputs."""

    hardware: Hardware
    seconds: Mapping[Group, float]
    workspaces: Mapping[Group, int]


def memory_profile(
    graph: Graph, schedule: Schedule, workspaces: Mapping[Group, int]
) -> NDArray[np.int64]:
    """The bytes live during each action, without the step's arguments and constants."""
    working = [workspaces[action] if isinstance(action, Group) else 0 for action in schedule]
    live = live_bytes(graph, tensors_of(graph, schedule), len(schedule))
    return live + np.array(working, np.int64)


def duration(graph: Graph, schedule: Schedule, costs: Costs) -> float:
    """Simulates the schedule on one stream for computing and one for each direction of copy."""
    hardware, clock = costs.hardware, 0.0
    streams = {Move.OFFLOAD: 0.0, Move.PREFETCH: 0.0}
    arrivals: dict[Value, float] = {}
    for action in schedule:
        if not isinstance(action, Copy):
            clock += costs.seconds[action]
        elif action.value in graph.local_slices:
            seconds = 2 * graph.sizes[action.value] / hardware.bytes_per_second
            clock += (hardware.kernel_seconds + seconds) * (action.move in streams)
        elif action.move in streams:
            seconds = hardware.copy_seconds(graph, action.value)
            streams[action.move] = max(clock, streams[action.move]) + seconds
            arrivals[action.value] = streams[action.move]
            clock += hardware.launch_seconds + hardware.copy_drag * seconds
        else:
            clock = max(clock, arrivals[action.value])
    return clock
