"""Measures stages and copies on the real device, within the memory that the step may take."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..plan._actions import Stage
from ..plan._costs import HARDWARE
from ..plan._graph import Graph, size_of
from ..plan._primitives import can_be_tried
from ..pool._arena import Arena
from ..pool._pool import arena_of, link_below
from ._arguments import in_pool
from ._cache import DiskCache
from ._compiler import Compiler, Executable

_LINK_TRIAL_BYTES = 16 << 20
_SPARE_PAGES = 8
_STEADY_SECONDS = 0.01


class DeviceMeter:
    """The planner's `Meter`."""

    def __init__(self, compiler: Compiler, cache: DiskCache) -> None:
        self._cache = cache
        self._compiler, self._device = compiler, compiler.device
        self._arena: Arena = arena_of(self._device)
        self._seconds: dict[Executable, float] = {}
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
        compiled = dict(zip(stages, self._compiler.stages(graph, stages, tuned=tuned), strict=True))
        for executable, stage in {made: stage for stage, made in compiled.items()}.items():
            if executable in self._seconds or not can_be_tried(stage.ops):
                continue
            key = "time", tuned, self._cache and self._compiler.identities.digest(graph, stage)
            if self._cache and (seconds := self._cache.read(*key)):
                self._seconds[executable] = seconds
            elif (
                seconds := self.time(executable, [graph.avals[v] for v in stage.reads])
            ) and self._cache:
                self._cache.write(seconds, *key)
        return {s: self._seconds[made] for s, made in compiled.items() if made in self._seconds}

    def time(self, executable: Executable, avals: Sequence[Any]) -> float | None:
        """Runs it on zeros, if there is room."""
        if executable not in self._seconds:
            if not self._has_room(sum(map(size_of, avals)) + executable.working_bytes, len(avals)):
                return None
            self._seconds[executable] = self._time(executable, avals)
        return self._seconds[executable]

    def link_bytes_per_second(self) -> float:
        link, size = link_below(self._device), _LINK_TRIAL_BYTES
        upper = self._arena.allocate(size) if self._has_room(size, 1) else 0
        lower = link.lower.allocate(size)
        try:
            if not (upper and lower):
                return self.hardware.link_bytes_per_second
            # The first round trip pays for the pages.
            for _ in range(2):
                link.synchronize()
                start = time.perf_counter()
                for to_lower in (True, False):
                    link.fence(link.start(to_lower, upper, lower, size))
                link.synchronize()
            return 2 * size / (time.perf_counter() - start)
        finally:
            for arena, address in ((self._arena, upper), (link.lower, lower)):
                if address:
                    arena.free(address)

    def lower_tier_bytes(self) -> int:
        return link_below(self._device).lower.stats().largest_free

    def _has_room(self, size: int, blocks: int) -> bool:
        stats = self._arena.stats()
        return (
            stats.live + size <= self._compiler.most_live_bytes
            and stats.held + size + (_SPARE_PAGES + blocks // 8) * stats.page <= stats.limit
        )

    def _time(self, executable: Executable, avals: Sequence[Any]) -> float:
        inputs = jax.block_until_ready([self._zeros(aval) for aval in avals])
        outputs = jax.block_until_ready(executable.call(*inputs))
        heirs = _heirs(inputs, outputs)

        def run(times: int) -> float:
            nonlocal outputs
            start = time.perf_counter()
            for _ in range(times):
                for donor, heir in heirs.items():
                    inputs[donor] = outputs[heir]
                del outputs
                outputs = executable.call(*inputs)
            jax.block_until_ready(outputs)
            return (time.perf_counter() - start) / times

        # Launches on a GPU overlap the work before them, as they do in a step.
        if self._device.platform == "gpu":
            return run(4)
        seconds = run(1)
        return min(seconds, run(1)) if seconds < _STEADY_SECONDS else seconds

    def _zeros(self, aval: Any) -> Any:
        if aval.dtype == jax.dtypes.float0:
            return np.zeros(aval.shape, aval.dtype)
        # Making them on the CPU would mean compiling for each shape.
        if self._device.platform == "cpu" and isinstance(aval.dtype, np.dtype):
            return in_pool(np.zeros(aval.shape, aval.dtype), self._device)
        with jax.default_device(self._device):
            return jnp.zeros(aval.shape, aval.dtype)


def _heirs(inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[int, int]:
    """For each input that was donated, an output that can stand in for it."""
    spare = defaultdict(list)
    for number, output in enumerate(outputs):
        spare[output.shape, output.dtype].append(number)
    return {
        number: spare[array.shape, array.dtype].pop()
        for number, array in enumerate(inputs)
        if isinstance(array, jax.Array) and array.is_deleted()
    }
