"""Chooses the stages that run as CUDA graphs, where the host can't launch kernels fast enough.

A graph launches a run of kernels in one call. It pays only while their addresses stay the same,
which planned placement sees to. But XLA keeps its graphs with the loaded executable, so stages that
share one each need a copy of it. Copies take time to load and memory outside the pool, so a step
that keeps the GPU busy without them gets none.
"""

from collections.abc import Mapping
from dataclasses import replace

from .._ir import Stage, duration, operations_run
from ..plan._layout import Layout
from ._meter import DeviceMeter, Timing

# A little more than the host takes to launch them. Several operations fuse into a kernel.
_SECONDS_PER_STAGE = 1e-4
_SECONDS_PER_OP = 4e-6
_LEAST_LAUNCH_SECONDS = 3e-4
_LEAST_GAIN = 0.1
# A stage is timed alone and over again. Among thousands of graphs the gain that this shows is lost:
# a ResNet of 2,498 layers is no faster with them.
_MOST_OPS = 10_000
# What the driver keeps on the device for graphs and their kernels: about twice what an H100's does.
_BYTES_PER_STAGE = 512 << 10
_BYTES_PER_OP = 2 << 10


def choose_replays(layout: Layout, meter: DeviceMeter, spare_bytes: int) -> Mapping[Stage, float]:
    """With the time that each then takes. `spare_bytes` is what the device has beside the pool."""
    graph, costs, tuned = layout.graph, layout.costs, layout.tuned
    if sum(len(stage.ops) for stage in costs.seconds) > _MOST_OPS:
        return {}
    estimated = {stage: Timing(s, _estimate_launch(stage)) for stage, s in costs.seconds.items()}
    if not _is_launch_bound(layout, estimated):
        return {}
    plain = meter.timings(graph, list(costs.seconds), tuned=tuned)
    if not _is_launch_bound(layout, estimated | plain):
        return {}

    slowest = []
    for stage in sorted(plain, key=lambda stage: -plain[stage].launch_seconds):
        spare_bytes -= _BYTES_PER_STAGE + _BYTES_PER_OP * len(stage.ops)
        if spare_bytes < 0 or plain[stage].launch_seconds < _LEAST_LAUNCH_SECONDS:
            break
        slowest.append(stage)
    # A stage may lose a little on the device, if the host gains more.
    return {
        stage: timing.seconds
        for stage, timing in meter.replay_timings(graph, slowest, tuned=tuned).items()
        if sum(timing) < (1 - _LEAST_GAIN) * sum(plain[stage])
    }


def _estimate_launch(stage: Stage) -> float:
    count = sum(operations_run(op.equation) for op in stage.ops if op.equation)
    return _SECONDS_PER_STAGE + _SECONDS_PER_OP * count


def _is_launch_bound(layout: Layout, timings: Mapping[Stage, Timing]) -> bool:
    costs = replace(layout.costs, seconds={stage: t.seconds for stage, t in timings.items()})
    launching = sum(timing.launch_seconds for timing in timings.values())
    return Timing(duration(layout.graph, layout.schedule, costs), launching).is_launch_bound
