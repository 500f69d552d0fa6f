"""Measures stages and copies on the real device, within the memory that the step may take."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._ir import HARDWARE, Graph, Stage, can_be_tried, size_of
from .._passes import OTHER_PICKS
from ..pool._pool import arena_of, link_below
from ._cache import DiskCache
from ._compiler import Compiler, Executable

_LINK_TRIAL_BYTES = 16 << 20
_LINK_TRIALS = 8
_SPARE_PAGES = 8
_MOST_ZEROS_COPIED = 1 << 19
_STEADY_SECONDS = 0.01
_LAUNCH_BOUND = 0.7
# What each further pick of an algorithm may take, of the workspace of the one before.
_WORKSPACE_SHARES = (0.6, 0.3, 0)
_MOST_WORKSPACE_SHARE = 0.9
_TUNER_OWN_BYTES = 1 << 20


class Timing(NamedTuple):
    seconds: float
    launch_seconds: float
    """The part of it until the call returned, where the device runs on by itself."""

    @property
    def is_launch_bound(self) -> bool:
        return self.launch_seconds > _LAUNCH_BOUND * self.seconds


class DeviceMeter:
    """The planner's `Meter`."""

    def __init__(self, compiler: Compiler, cache: DiskCache) -> None:
        self._cache = cache
        self._compiler, self._device = compiler, compiler.device
        self._devices = compiler.devices
        self._timings: dict[Executable, Timing] = {}
        self.hardware = HARDWARE[self._device.platform]

    def workspaces(self, graph: Graph, stages: Sequence[Stage], *, tuned: bool) -> dict[Stage, int]:
        workspaces = {}
        for stage, made in zip(
            stages, self._compiler.stages(graph, stages, tuned=tuned), strict=True
        ):
            # On the CPU a table of the outputs counts as one of them.
            unplanned = made.output_bytes - sum(graph.new_bytes[value] for value in stage.writes)
            workspaces[stage] = made.temporary_bytes + max(0, unplanned)
        return workspaces

    def seconds(self, graph: Graph, stages: Sequence[Stage], *, tuned: bool) -> dict[Stage, float]:
        return {s: timing.seconds for s, timing in self.timings(graph, stages, tuned=tuned).items()}

    def device_seconds(self, graph: Graph, nodes: Sequence[Stage]) -> dict[Stage, float]:
        return {
            node: min(timing.seconds, self.hardware.estimate(graph, node))
            if timing.is_launch_bound
            else timing.seconds
            for node, timing in self.timings(graph, nodes, tuned=True).items()
        }

    def with_leaner_algorithms(self, graph: Graph, node: Stage) -> list[Stage]:
        if not self.hardware.tunes:
            return []
        convolution, forms = node.ops[-1], []
        (fastest,) = self._compiler.stages(graph, [node], tuned=True)
        workspace = fastest.temporary_bytes
        for pick, share in zip(OTHER_PICKS, _WORKSPACE_SHARES, strict=True):
            # XLA keeps the output of the first algorithm that runs, to check the others against.
            # That one has the output's room for its workspace too.
            allowed = share * workspace + graph.bytes_of(convolution.outputs)
            allowed = min(allowed, _MOST_WORKSPACE_SHARE * workspace)
            most = self._devices.stats().live + int(allowed) + _TUNER_OWN_BYTES
            most += graph.bytes_of(convolution.inputs + convolution.outputs)
            form = replace(node, picks=((convolution, pick),))
            made = self._compiler.tune_within(graph, form, most)
            if not made or made.temporary_bytes >= workspace:
                break
            forms.append(form)
            workspace = made.temporary_bytes
        return forms

    def time(self, executable: Executable, avals: Sequence[Any]) -> Timing | None:
        """Runs it on zeros, if there is room, and no other process would have to join in."""
        if self._devices.peers:
            return None
        if executable not in self._timings:
            if not self._has_room(sum(map(size_of, avals)) + executable.working_bytes, len(avals)):
                return None
            self._timings[executable] = self._time(executable, avals)
        return self._timings[executable]

    def link_bytes_per_second(self) -> float:
        link, own, size = link_below(self._device), arena_of(self._device), _LINK_TRIAL_BYTES
        upper = own.allocate(size) if self._has_room(size, 1) else 0
        lower = link.lower.allocate(size)
        try:
            if not (upper and lower):
                return self.hardware.link_bytes_per_second
            # The first round trip pays for the pages, and other programs can hold up any.
            quickest = math.inf
            for _ in range(_LINK_TRIALS):
                link.synchronize()
                start = time.perf_counter()
                for to_lower in (True, False):
                    link.fence(link.start(to_lower, upper, lower, size))
                link.synchronize()
                quickest = min(quickest, time.perf_counter() - start)
            return 2 * size / quickest
        finally:
            for arena, address in ((own, upper), (link.lower, lower)):
                if address:
                    arena.free(address)

    def lower_tier_bytes(self) -> int:
        return self._devices.lower_tier_bytes()

    def replay_timings(
        self, graph: Graph, stages: Sequence[Stage], *, tuned: bool
    ) -> dict[Stage, Timing]:
        """Of those that can run as CUDA graphs in the same workspace, which the plan rests on."""
        timings: dict[Stage, Timing] = {}
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            plain = self._compiler.stages(graph, stages, tuned=tuned)
            replayed = self._compiler.stages(graph, stages, tuned=tuned, replayed=True)
            alike = [
                stage
                for stage, old, new in zip(stages, plain, replayed, strict=True)
                if old.temporary_bytes == new.temporary_bytes
            ]
            timings = self.timings(graph, alike, tuned=tuned, replayed=True)
        return timings

    def timings(
        self, graph: Graph, stages: Sequence[Stage], *, tuned: bool, replayed: bool = False
    ) -> dict[Stage, Timing]:
        """Leaves out those that can't be tried."""
        executables = self._compiler.stages(graph, stages, tuned=tuned, replayed=replayed)
        compiled = dict(zip(stages, executables, strict=True))
        for made, stage in {made: stage for stage, made in compiled.items()}.items():
            if made in self._timings or not can_be_tried(stage.ops):
                continue
            digest = self._cache and self._compiler.identities.digest(graph, stage)
            # The size of its workspace stands for the algorithms that it was compiled with.
            key = "time", digest, tuned, replayed, made.temporary_bytes, made.lacked_room
            if known := self._cache.read(*key):
                self._timings[made] = Timing(*known)
            elif timing := self.time(made, list(map(graph.form, stage.reads))):
                self._cache.write(timing, *key)
        return {s: self._timings[made] for s, made in compiled.items() if made in self._timings}

    def _has_room(self, size: int, blocks: int) -> bool:
        stats = self._devices.stats()
        return (
            stats.live + size <= self._compiler.most_live_bytes
            and stats.held + size + (_SPARE_PAGES + blocks // 8) * stats.page <= stats.limit
        )

    def _time(self, executable: Executable, avals: Sequence[Any]) -> Timing:
        with _jax.allowing_types(_jax.types_of(avals)):
            inputs = jax.block_until_ready([self._zeros(aval) for aval in avals])
        call = partial(self._devices.run, executable.call, inputs, executable.output_bytes)
        outputs = jax.block_until_ready(call())
        heirs, on_gpu = _heirs(inputs, outputs), self._device.platform == "gpu"

        def run(times: int) -> Timing:
            nonlocal outputs
            start = time.perf_counter()
            for _ in range(times):
                for donor, heir in heirs.items():
                    inputs[donor] = outputs[heir]
                del outputs
                outputs = call()
            launched = time.perf_counter() if on_gpu else start
            jax.block_until_ready(outputs[-1:])
            return Timing((time.perf_counter() - start) / times, (launched - start) / times)

        # Launches on a GPU overlap the work before them, as they do in a step.
        if on_gpu:
            return min(run(4), run(4))
        timing = run(1)
        return min(timing, run(1)) if timing.seconds < _STEADY_SECONDS else timing

    def _zeros(self, aval: Any) -> Any:
        if aval.dtype == jax.dtypes.float0:
            return np.zeros(aval.shape, aval.dtype)
        # Making them on the device means compiling for each shape, which only large ones are worth.
        is_quicker = self._device.platform == "cpu" or aval.size <= _MOST_ZEROS_COPIED
        if is_quicker and isinstance(aval.dtype, np.dtype):
            return self._devices.put(np.zeros(aval.shape, aval.dtype), aval)
        if self._devices.mesh:
            return jnp.zeros(aval.shape, aval.dtype, device=aval.sharding)
        with jax.default_device(self._device):
            return jnp.zeros(aval.shape, aval.dtype)


def _heirs(inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[int, int]:
    """For each input that was donated, an output that can stand in for it."""
    spare = dict(enumerate(outputs))

    def take(array: Any) -> int:
        number = next(
            number
            for number, output in spare.items()
            if (output.shape, output.dtype) == (array.shape, array.dtype)
            and output.sharding.is_equivalent_to(array.sharding, array.ndim)
        )
        del spare[number]
        return number

    return {
        number: take(array)
        for number, array in enumerate(inputs)
        if isinstance(array, jax.Array) and array.is_deleted()
    }
