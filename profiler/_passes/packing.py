"""Best-fit buffer assignment: predicts the holes that XLA will leave between a plan's buffers.

XLA gives each buffer a fixed offset, the largest first, in the smallest gap that is free for all of
its life. A schedule that fills the memory with buffers of several sizes can lose a fifth to that.
"""

from dataclasses import dataclass

import numpy as np

from .._ir import Candidate, Graph, Group, Value, tensors_of
from .estimate import overwritten_by_outputs
from .segments import small_kernels

_BUFFERS_IN_PEAK = 500
"""A buffer smaller than the peak divided by this is assumed to fit into a hole."""
_MOST_GUESSED_SHARE, _FEW_OPS = 0.06, 50
_SHARE_WITH_STREAMS = 0.08
"""Early copies keep the memory full from start to end, so that no hole closes."""


@dataclass
class Buffer:
    size: int
    first: int
    last: int


def guessed_holes(graph: Graph, free_bytes: int) -> int:
    """The bytes to leave for holes before there is a schedule, going by the largest value. A short
    graph is quick to plan again, so it needs no guess."""
    if len(graph.ops) < _FEW_OPS:
        return 0
    if graph.streamed:
        return int(_SHARE_WITH_STREAMS * free_bytes)
    return int(min(max(graph.new_bytes, default=0) / 2, _MOST_GUESSED_SHARE * free_bytes))


def packed_need(candidate: Candidate) -> int:
    """The candidate's need with the holes, and with XLA's copies of small convolution kernels."""
    least = candidate.peak_bytes / _BUFFERS_IN_PEAK
    large = [buffer for buffer in _buffers_of(candidate) if buffer.size > least]
    holes = max(0, packed_bytes(large) - candidate.peak_bytes)
    return candidate.need_bytes + holes + candidate.graph.bytes_of(small_kernels(candidate))


def packed_bytes(buffers: list[Buffer]) -> int:
    buffers = sorted(buffers, key=lambda buffer: (-buffer.size, buffer.first - buffer.last))
    firsts = np.array([buffer.first for buffer in buffers])
    lasts = np.array([buffer.last for buffer in buffers])
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for count, buffer in enumerate(buffers):
        beside = np.flatnonzero((firsts[:count] <= buffer.last) & (lasts[:count] >= buffer.first))
        beside = beside[np.argsort(starts[beside])]
        gap_starts = np.maximum.accumulate(np.append(0, ends[beside]))
        gaps = np.append(starts[beside] - gap_starts[:-1], np.inf)
        large_enough = np.flatnonzero(gaps >= buffer.size)
        starts[count] = gap_starts[large_enough[gaps[large_enough].argmin()]]
        ends[count] = starts[count] + buffer.size
    return int(ends.max(initial=0))


def _buffers_of(candidate: Candidate) -> list[Buffer]:
    """A buffer for each workspace and each tensor. An output shares the operand's that it
    overwrites."""
    graph, schedule = candidate.graph, candidate.schedule
    workspaces = [candidate.costs.workspaces[a] if isinstance(a, Group) else 0 for a in schedule]
    buffers: list[Buffer] = []
    latest: dict[Value, Buffer] = {}
    for tensor in tensors_of(graph, schedule):
        action, size = schedule[tensor.first], graph.new_bytes[tensor.value]
        pairs = overwritten_by_outputs(action.ops[-1]) if isinstance(action, Group) else []
        operand = next((x for x, output in pairs if output == tensor.value), None)
        shared = latest.get(operand) if isinstance(operand, Value) else None
        if shared and shared.last == tensor.first and shared.size == size:
            shared.last = tensor.last
            workspaces[tensor.first] += size
            latest[tensor.value] = shared
        else:
            latest[tensor.value] = Buffer(size, tensor.first, tensor.last)
            buffers.append(latest[tensor.value])
    return buffers + [Buffer(size, at, at) for at, size in enumerate(workspaces) if size > 0]
