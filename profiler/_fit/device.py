"""The devices that a program runs on, and the memory that they have, with the pool or without."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
from jax.sharding import Mesh

from .. import _jax
from .._ir import HARDWARE, TRANSFER, Hardware
from ..pool._arena import Allocation, Arena, ceiling
from ..pool._library import UNLIMITED, Place, check, native
from ..pool._pool import arena_of, is_installed, link_below

_LINK_TRIAL_BYTES, _LINK_TRIALS = 8 << 20, 5
# The pool's limit counts whole pages, and a step's blocks end inside some.
_SPARE_PAGES = 4
_MOST_SPARE_BYTES, _NEED_PER_SPARE_BYTE = 24 << 20, 64


class Devices:
    def __init__(self, lowering: _jax.Lowering) -> None:
        given = [sharding for sharding in lowering.shardings if sharding]
        meshes = [*(getattr(own, "mesh", None) for own in given), lowering.context_mesh]
        meshes.append(_jax.mesh_within(lowering.jaxpr))
        # A mesh of one device matters only for opening a `shard_map`.
        equations = _jax.all_equations(_jax.opened(lowering.jaxpr)[0].eqns)
        least = 1 if any(own.primitive.name == "shard_map" for own in equations) else 2
        self.mesh = next((m for m in meshes if isinstance(m, Mesh) and m.size >= least), None)
        devices = (
            set(self.mesh.devices.flat) if self.mesh else {d for s in given for d in s.device_set}
        )
        self._all = sorted(devices, key=lambda device: device.id) or [_jax.default_device()]
        self.first = self._all[0]
        self.is_gpu = self.first.platform == "gpu"
        if any(device.process_index != jax.process_index() for device in self._all):
            raise NotImplementedError("A step over several processes can't be one program yet.")

    def limit(self) -> int:
        """The pool's, or else the device's size."""
        if is_installed():
            return arena_of(self.first).stats().limit
        return (self.first.memory_stats() or {}).get("bytes_limit") or Arena.on_host().capacity()

    def with_spare(self, need: int) -> int:
        """The least limit of the pool under which a program of that need runs."""
        if not is_installed():
            return need
        spare = min(_MOST_SPARE_BYTES, need // _NEED_PER_SPARE_BYTE)
        return need + spare + _SPARE_PAGES * arena_of(self.first).stats().page

    def live_bytes(self) -> int:
        return arena_of(self.first).stats().live if is_installed() else 0

    @contextmanager
    def tuning_within(self, live_bytes: int | None) -> Iterator[None]:
        """XLA's autotuner passes over any algorithm that would bring the pool above that."""
        if not (self.is_gpu and is_installed()):
            yield
            return
        try:
            with ceiling(UNLIMITED if live_bytes is None else live_bytes):
                yield
        finally:
            arena_of(self.first).trim()

    def hardware(self, *, offloads: bool) -> Hardware:
        hardware = HARDWARE[self.first.platform]
        speed = _link_bytes_per_second(self.first) if offloads and self.is_gpu else None
        return replace(hardware, link_bytes_per_second=speed) if speed else hardware

    def host_bytes(self) -> int:
        """What each device may offload."""
        arena = _host_arena(self.first)
        stats, sharers = arena.stats(), 1 if self.is_gpu else len(self._all)
        spare = _SPARE_PAGES * stats.page
        return max(0, min(stats.limit, arena.obtainable()) - stats.held - spare) // sharers

    def reserve_on_host(self, size: int) -> None:
        """Takes the pages now, since a run that fails has already used up its donations."""
        for arena, sharers in Counter(map(_host_arena, self._all)).items():
            Allocation(arena, sharers * size, 0).free()


_spill_files: set[Arena] = set()
"""Each stays open, since a run may be using it."""


def _host_arena(device: jax.Device) -> Arena:
    if is_installed():
        return link_below(device).lower
    return Arena.pinned(device.local_hardware_id) if device.platform == "gpu" else _own_spill_file()


@cache
def _own_spill_file() -> Arena:
    return Arena.in_file(Path(tempfile.gettempdir()))


def register_transfers(device: jax.Device) -> None:
    """Tells XLA what serves the copies, and on the CPU tells that which file to use."""
    _register_handler("CUDA" if device.platform == "gpu" else device.platform)
    if device.platform == "cpu":
        _spill_files.add(arena := _host_arena(device))
        native.shoehorn_set_spill_file(arena.handle)


@cache
def _register_handler(platform: str) -> None:
    handler = jax.ffi.pycapsule(getattr(native, f"shoehorn_transfer_{platform.lower()}"))
    jax.ffi.register_ffi_target(TRANSFER, handler, platform=platform)


@cache
def _link_bytes_per_second(device: jax.Device) -> float | None:
    """Rounded to a power of two, so that each process writes the program that JAX has cached."""
    arenas = Arena.on_device(device.local_hardware_id), _host_arena(device)
    try:
        blocks = [Allocation(arena, _LINK_TRIAL_BYTES, 0) for arena in arenas]
    except MemoryError:
        return None
    upper, lower = (Place(block.arena.handle, block.address, 0) for block in blocks)
    quickest = math.inf
    for _ in range(_LINK_TRIALS):
        start = time.perf_counter()
        check(native.shoehorn_copy(lower, upper, _LINK_TRIAL_BYTES))
        check(native.shoehorn_copy(upper, lower, _LINK_TRIAL_BYTES))
        quickest = min(quickest, time.perf_counter() - start)
    for block in blocks:
        block.free()
    return 2 ** math.floor(math.log2(2 * _LINK_TRIAL_BYTES / quickest / 3)) * 3
