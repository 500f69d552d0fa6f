"""Compiles and times library kernels, whose time and workspace can't be told from shapes.

XLA takes a convolution's fastest algorithm whatever its workspace, but passes over one that the
pool refuses. So one with a large workspace is tuned again under lower and lower ceilings. XLA
remembers each choice, and the whole program then gets it without tuning.
"""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax

from .. import _jax
from .._ir import (
    CONVOLUTION,
    Candidate,
    Graph,
    Op,
    can_be_tried,
    evaluate_on_mesh,
    has_own_kernel,
    make_group,
    work_of,
)
from .._passes import LEANER_ALGORITHMS, Kernel, Kernels, kernel_key, ops_to_compile
from .device import Devices, memory_analysis
from .scratch import scratch_bytes

# The share of the previous algorithm's workspace that each leaner one may take.
_WORKSPACE_SHARES = (0.6, 0.3, 0)
_MOST_WORKSPACE_SHARE = 0.9
_TUNER_OWN_BYTES = 1 << 20
# A smaller workspace isn't worth the time that it takes to try the algorithms again.
_WORKSPACES_IN_FREE_BYTES = 8
_LAUNCHES, _REPEATS, _MOST_SPREAD, _LAUNCH_BOUND = 3, 3, 1.25, 0.7
_LONG_SECONDS, _MOST_TIMED_FLOPS = 0.02, 4e14
"""A launch's overhead is negligible for a longer kernel. One with more flops isn't worth timing."""


def unmeasured(
    candidate: Candidate, known: Kernels, least_bytes: float, *, repeated: bool
) -> dict[Hashable, tuple[Graph, Op]]:
    """The distinct kernels that aren't `known`, and touch at least `least_bytes`. With `repeated`,
    also smaller ones that run more than once."""
    runs = Counter((graph, group.ops[-1]) for graph, group in candidate.groups())
    found = {}
    for (graph, op), count in runs.items():
        matters = (repeated and count > 1) or graph.bytes_of(op.inputs + op.outputs) >= least_bytes
        if matters and has_own_kernel(op) and (key := kernel_key(graph, op)) not in known:
            found[key] = graph, op
    return found


def seconds_on_zeros(computation: Any) -> float:
    """Times a run on zeros. It runs twice, since the first loads kernels and maps pages."""
    launch, times = _jax.launcher_for(computation), list[float]()
    for _ in range(2):
        zeros = jax.block_until_ready(_jax.zero_arguments(computation))
        start = time.perf_counter()
        jax.block_until_ready(launch(*zeros))
        times.append(time.perf_counter() - start)
        del zeros
    return min(times)


class Tuner:
    def __init__(self, devices: Devices, options: Mapping[str, Any], most_live_bytes: int) -> None:
        self._devices, self._most_live_bytes = devices, most_live_bytes
        # Each process tunes by itself, and may tune other kernels than the rest.
        alone = {"xla_gpu_shard_autotuning": False} if devices.peers and devices.is_cuda else {}
        self._options = {**options, **alone}

    def kernels(self, graph: Graph, op: Op, free_bytes: int) -> list[Kernel]:
        """The fastest algorithm, and then leaner ones if its workspace is large."""
        # If not even its operands fit, no candidate should count on it.
        found = [self._kernel(graph, op, 0, self._most_live_bytes) or Kernel(self._most_live_bytes)]
        can_pick = op.name == CONVOLUTION and self._devices.is_cuda and self._devices.arenas
        for algorithm, share in zip(LEANER_ALGORITHMS, _WORKSPACE_SHARES, strict=True):
            last = found[-1].workspace
            if not can_pick or not free_bytes < last * _WORKSPACES_IN_FREE_BYTES:
                break
            # XLA keeps the output of the first algorithm that runs, to check the others against.
            allowed = share * last + graph.bytes_of(op.outputs)
            most = int(min(allowed, _MOST_WORKSPACE_SHARE * last)) + _TUNER_OWN_BYTES
            most += self._devices.live_bytes() + graph.bytes_of(op.inputs + op.outputs)
            leaner = self._kernel(graph, op, algorithm, min(most, self._most_live_bytes))
            if not leaner or leaner.workspace >= last:
                break
            found.append(leaner)
        return [Kernel(*fields) for fields in self._devices.peers.gather(found)[0]]

    def _kernel(self, graph: Graph, op: Op, algorithm: int, live_bytes: int) -> Kernel | None:
        # In a loop's body, the operation has the shapes that it has on one device.
        alone = op if graph.mesh else replace(op, callers=())
        group = replace(make_group(graph, [alone], []), algorithm=algorithm)

        def kernel(*operands: Any) -> Any:
            env = dict(zip(group.reads, operands, strict=True))
            env = evaluate_on_mesh(graph, ops_to_compile(group), env)
            return [env[value] for value in op.outputs]

        avals = [_jax.abstract_argument(graph.sharded_aval(value)) for value in group.reads]
        place = None if graph.mesh else _jax.sharding_on(self._devices.first)
        jitted = jax.jit(kernel, out_shardings=place, compiler_options=self._options)
        with _jax.x64_if_needed(_jax.dtypes_of(graph.avals[v] for v in op.inputs + op.outputs)):
            computation = _jax.computation_of(jitted.lower(*avals))
        try:
            with self._devices.tuning_within(live_bytes):
                workspace = memory_analysis(computation).temp_size_in_bytes
        except jax.errors.JaxRuntimeError:
            if self._devices.is_cpu:
                raise
            return None
        scratch = scratch_bytes([op.equation] if op.equation else [], self._devices)
        need = self._devices.with_spare(
            workspace + scratch + graph.bytes_of(op.inputs + op.outputs)
        )
        has_memory = need <= min(
            self._devices.free_bytes(), self._most_live_bytes - self._devices.live_bytes()
        )
        is_timed = self._devices.is_cuda and not self._devices.peers and can_be_tried([op])
        is_timed = is_timed and work_of(graph, group)[0] < _MOST_TIMED_FLOPS
        return Kernel(workspace, _device_seconds(computation) if is_timed and has_memory else None)


def _device_seconds(computation: Any) -> float | None:
    """The kernel's time. None if launching takes as long, or other programs disturb the timing."""
    launch, zeros = _jax.launcher_for(computation), _jax.zero_arguments(computation)

    def timed(launches: int) -> tuple[float, float]:
        start, results = time.perf_counter(), None
        for _ in range(launches):
            del results
            results = launch(*zeros)
        launched = time.perf_counter() - start
        jax.block_until_ready(results)
        return time.perf_counter() - start, launched

    timed(1)
    if (once := timed(1)[0]) > _LONG_SECONDS:
        quick, slow = sorted((once, timed(1)[0]))
        return quick if slow < _MOST_SPREAD * quick else None
    few = [timed(_LAUNCHES)[0] for _ in range(_REPEATS)]
    many, launched = min(timed(3 * _LAUNCHES) for _ in range(_REPEATS))
    is_steady = max(few) < _MOST_SPREAD * min(few) and many > 2 * min(few)
    if not is_steady or launched > _LAUNCH_BOUND * many:
        return None
    return (many - min(few)) / (2 * _LAUNCHES)
