"""The devices that a program runs on, and the memory that they have, with the pool or without."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

from .. import _jax
from .._errors import UnsupportedError
from .._ir import TRANSFER, size_of
from ..pool._bindings import UNLIMITED, Arena, ceiling, native, padded
from ..pool._xla import arena_of, host_arena_of, is_installed
from .host_array import host_is_full
from .peers import Peers

# The pool's limit counts whole pages, and a step's blocks end inside some.
_SPARE_PAGES = 4
_MOST_SPARE_BYTES, _NEED_PER_SPARE_BYTE = 24 << 20, 64
_ARGUMENT_BYTES_PER_SPARE_BYTE = 8


class Devices:
    def __init__(self, lowering: _jax.Lowering) -> None:
        given = [sharding for sharding in lowering.shardings if sharding]
        meshes = [*(getattr(sharding, "mesh", None) for sharding in given), lowering.context_mesh]
        meshes.append(_jax.mesh_within(lowering.jaxpr))
        concrete = [mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.size]
        least = 1 if concrete and _depends_on_its_mesh(lowering.jaxpr) else 2
        self.mesh = next((mesh for mesh in concrete if mesh.size >= least), None)
        everyone = (
            set(self.mesh.devices.flat) if self.mesh else {d for s in given for d in s.device_set}
        ) or {_jax.default_device()}
        local = (device for device in everyone if device.process_index == jax.process_index())
        self.local = sorted(local, key=lambda device: device.id)
        if not self.local:
            raise ValueError(
                "This process has none of the devices that the step runs on.\n"
                "Call the step only in those that have."
            )
        self.first = self.local[0]
        backend = _jax.backend_of(self.first)
        self.is_cpu, self.is_cuda = backend == "cpu", backend == "cuda"
        self.peers = Peers({device.process_index for device in everyone})
        is_served = is_installed() and self.first.platform == jax.default_backend()
        self.arenas = Counter(map(arena_of, self.local if is_served else ()))
        """The pool's arenas, each with how many devices use it. CPU devices share one."""
        donated = (number for number in lowering.in_numpy if lowering.donated[number])
        self._numpy_bytes = sum(size_of(lowering.jaxpr.in_avals[number]) for number in donated)
        self._page = max((arena.stats().page for arena in self.arenas), default=0)

    def limit(self) -> int:
        """The pool's limit for each device, or else the device's size."""
        if self.arenas:
            return min(arena.stats().limit // sharers for arena, sharers in self.arenas.items())
        return (self.first.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total

    def free_bytes(self) -> int:
        """What other arrays and other processes leave free on each device."""
        if not self.arenas:
            return self.limit() - (self.first.memory_stats() or {}).get("bytes_in_use", 0)
        each = self.arenas.items()
        return min((arena.most_held() - arena.stats().held) // sharers for arena, sharers in each)

    def live_bytes(self) -> int:
        return max(
            (arena.stats().live // sharers for arena, sharers in self.arenas.items()), default=0
        )

    def present(self, lowering: _jax.Lowering) -> list[int]:
        """The arguments that lie on the devices already."""
        numbers = (n for n in range(len(lowering.donated)) if n not in lowering.absent)
        return [number for number in numbers if not self.mesh or lowering.shardings[number]]

    def rounding(self, lowering: _jax.Lowering) -> int:
        """What a call's new blocks take beyond their sizes."""
        pages = _SPARE_PAGES if lowering.absent else _SPARE_PAGES // 2
        blocks = len(lowering.absent) + len(lowering.shardings) - len(lowering.donated)
        return pages * self._page + (blocks - sum(lowering.donated)) * padded(1) * bool(self._page)

    def spare(self, size: int) -> int:
        """What a plan leaves of a budget, so that it runs when that becomes the pool's limit."""
        share = min(_MOST_SPARE_BYTES, size // _NEED_PER_SPARE_BYTE)
        return share + _SPARE_PAGES * self._page if self.arenas else 0

    def with_spare(self, need: int) -> int:
        return need + self.spare(2 * need + 2 * _SPARE_PAGES * self._page)

    def scattering(self, arrays: int, size: int) -> int:
        """The bytes lost to pages that so many arguments fill only in part, wherever they lie."""
        most = max(_MOST_SPARE_BYTES, size // _ARGUMENT_BYTES_PER_SPARE_BYTE)
        return min(most, (2 * arrays + 2 + _SPARE_PAGES) * self._page)

    @contextmanager
    def tuning_within(self, live_bytes: int | None) -> Iterator[None]:
        """Makes XLA's autotuner skip any algorithm that would bring the pool above `live_bytes`."""
        try:
            most = live_bytes if live_bytes is not None and self.is_cuda else UNLIMITED
            within = ceiling(most) if is_installed() else nullcontext()
            with within, _jax.caching_quick_compilations():
                yield
        finally:
            if self.is_cuda:
                self.trim()

    def trim(self) -> None:
        for arena in self.arenas:
            arena.trim()

    def host_limit(self) -> int:
        """What each device may hold on the host, in all. Each GPU has a limit of its own, but they
        share the system's memory."""
        arena, count = host_arena(self.first), len(self.local)
        if not self.is_cuda:
            return arena.most_held() // count
        stats = arena.stats()
        # Donated NumPy arrays give their memory up. A `HostArray` counts as one, but its blocks are
        # held already.
        spare = arena.obtainable() - stats.reserved + max(0, self._numpy_bytes - count * stats.held)
        return min(stats.limit, stats.reserved + spare // count)

    def host_bytes(self) -> int:
        """What is left of `host_limit`, counting as free the blocks that this step's state has."""
        stats, sharers = host_arena(self.first).stats(), 1 if self.is_cuda else len(self.local)
        others = max(0, stats.held // sharers - self._numpy_bytes // len(self.local))
        return max(0, self.host_limit() - others - _SPARE_PAGES * stats.page)

    def reserve_on_host(self, size: int) -> None:
        """Takes the pages now, since a run that fails has already used up its donations."""
        for arena, sharers in Counter(map(host_arena, self.local)).items():
            if not native.shoehorn_reserve(arena.handle, sharers * size):
                raise host_is_full(sharers * size)


def memory_analysis(computation: Any) -> Any:
    """Compiles the computation, and returns XLA's figures for its memory."""
    if (memory := computation.compile().memory_analysis()) is None:
        raise UnsupportedError(
            "This back end has no memory_analysis, so fit can't tell whether a budget holds.\n"
            "Use jax.jit here, or run on the CPU with JAX_PLATFORMS=cpu."
        )
    return memory


def working_bytes(memory: Any) -> int:
    """The bytes that a run takes on top of its arguments, by XLA's `memory_analysis`."""
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def register_transfers(device: jax.Device) -> None:
    """Registers the copies' FFI handler with XLA. On the CPU, it also sets their spill file."""
    _register_handler("CUDA" if device.platform == "gpu" else device.platform)
    if device.platform == "cpu":
        _spill_files.add(arena := host_arena(device))
        native.shoehorn_set_spill_file(arena.handle)


_spill_files: set[Arena] = set()
"""Keeps each spill file open, since a run may still be using it."""


def host_arena(device: jax.Device) -> Arena:
    if is_installed():
        return host_arena_of(device)
    return (
        Arena.pinned(device.local_hardware_id)
        if device.platform == "gpu"
        else _spill_file_without_pool()
    )


@cache
def _spill_file_without_pool() -> Arena:
    return Arena.in_file(Path(tempfile.gettempdir()))


@cache
def _register_handler(platform: str) -> None:
    handler = jax.ffi.pycapsule(getattr(native, f"shoehorn_transfer_{platform.lower()}"))
    jax.ffi.register_ffi_target(TRANSFER, handler, platform=platform)


def _depends_on_its_mesh(jaxpr: _jax.Jaxpr) -> bool:
    """Whether even a mesh of one device matters: for inlining a `shard_map`, or because explicit
    axes are part of some value's type."""
    avals = list(jaxpr.in_avals)
    for equation in _jax.all_equations(_jax.unpack_jaxpr(jaxpr)[0].eqns):
        if equation.primitive.name == "shard_map":
            return True
        avals += [variable.aval for variable in equation.outvars]
    return any(any(aval.sharding.spec) for aval in avals if hasattr(aval, "sharding"))
