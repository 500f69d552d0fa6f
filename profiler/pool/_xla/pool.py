"""The one pool of a process: an arena for each device, and host memory for each."""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import jax

from ... import _jax
from ..._errors import UnsupportedError
from ..._sizes import Size, format_size, parse_size
from .._bindings import UNLIMITED, Arena, PoolStats, check_pool
from . import hook, settings
from .late_frees import wait_until


class Pool:
    """The memory that XLA's buffers live in. `install` returns it."""

    def __init__(self, *, may_be_late: bool = False) -> None:
        check_pool_is_possible("install")
        fraction = None
        # Before JAX starts, so that a refusal can be mended in the same process.
        if _jax.cuda_plugins():
            settings.check_gpu_settings()
            fraction = settings.memory_fraction()
        is_late = _jax.backends_have_started()
        host = hook.start_jax(may_be_late=may_be_late)
        # Not by device, since `clear_backends` makes new ones.
        self._arenas: dict[str, Arena] = {}
        self._pinned: dict[str, Arena] = {}
        for device in _jax.local_devices():
            arena, gpu = hook.prove(device, host)
            self._arenas[str(device)] = arena
            if gpu is not None:
                self._pinned[str(device)] = Arena.pinned(gpu)
                # Its tier may have been given a limit already.
                if fraction and arena.stats().limit == arena.capacity():
                    arena.set_limit(int(fraction * arena.capacity()))
        if is_late:
            hook.adopt_arrays(host)
        self._spill_file: Arena | None = None
        self._host_limit = UNLIMITED
        self._spill_dir = Path(tempfile.gettempdir())

    def stats(self, device: jax.Device | None = None) -> PoolStats:
        return self._arena(device).summary()

    def trim(self, device: jax.Device | None = None) -> None:
        """Gives unused memory back to the system, on the device and on the host."""
        self._arena(device).trim()
        if on_host := self._pinned.get(str(device or jax.local_devices()[0]), self._spill_file):
            on_host.trim()

    def _arena(self, device: jax.Device | None) -> Arena:
        if device is None:
            return next(iter(self._arenas.values()))
        if str(device) not in self._arenas:
            raise ValueError(f"The pool serves {', '.join(self._arenas)}, and not {device}.")
        return self._arenas[str(device)]

    def _host_arena(self, device: jax.Device) -> Arena:
        """Where the device offloads to. For the CPU it is a file, since RAM would save nothing."""
        if str(device) in self._pinned:
            return self._pinned[str(device)]
        if not self._spill_file:
            self._spill_file = Arena.in_file(self._spill_dir)
            self._spill_file.set_limit(self._host_limit)
        return self._spill_file

    def _set_limit(self, limit: int) -> None:
        wait_until(lambda: all(arena.stats().held <= limit for arena in self._arenas.values()))
        for device, arena in self._arenas.items():
            if (held := arena.stats().held) > limit:
                raise ValueError(
                    f"Arrays on {device} already hold {format_size(held)}, which is over the "
                    f"limit of {format_size(limit)}. Delete them first, or raise the limit."
                )
        for arena in self._arenas.values():
            arena.set_limit(limit)

    def _set_host_memory(self, limit: int | None, spill_dir: Path | None) -> None:
        with one_step_at_a_time:
            if limit:
                for arena in filter(None, [*self._pinned.values(), self._spill_file]):
                    arena.set_limit(limit)
                self._host_limit = limit
            if spill_dir and spill_dir != self._spill_dir:
                self._spill_dir, self._spill_file = spill_dir, None
                # Now, so that a warning about the folder comes where it was chosen.
                self._host_arena(_jax.local_devices()[0])


one_step_at_a_time = threading.RLock()
"""A plan counts on the free memory that it saw, so steps take turns where that is short."""

_installing = threading.Lock()
_pool: Pool | None = None
_waiting = ExitStack()
_when_installed: list[Callable[[], None]] = []


def install(
    limit: Size | None = None,
    *,
    host_limit: Size | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> Pool:
    """Replaces XLA's allocator with the pool. Call it before JAX first computes.

    Called again, it returns the same pool, and changes what is given. It raises `UnsupportedError`
    without the native library, on macOS, and on a back end other than the CPU or CUDA.

    Args:
        limit: The most that the pool holds on each device, holes included. Without it the pool
            grows on demand, on a GPU up to any `XLA_CLIENT_MEM_FRACTION`.
        host_limit: The most that `fit` offloads to: pinned memory for a GPU, or a spill file for
            the CPU.
        spill_dir: The folder for that file, in place of the system's temporary one.
    """
    global _pool
    limit_bytes = None if limit is None else parse_size(limit, "limit")
    host_bytes = None if host_limit is None else parse_size(host_limit, "host_limit")
    folder = None if spill_dir is None else Path(spill_dir).absolute()
    if folder and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise ValueError(f"The spill_dir {folder} is not a folder that can be written to.")
    with _installing:
        _waiting.close()
        _pool = _pool or Pool()
    while _when_installed:
        _when_installed.pop()()
    if limit_bytes:
        _pool._set_limit(limit_bytes)
    if host_bytes or folder:
        _pool._set_host_memory(host_bytes, folder)
    return _pool


def check_pool_is_possible(needed_for: str) -> None:
    """Raises if there can be no pool. The back end is checked only if JAX has started already."""
    check_pool(needed_for, _jax.local_devices()[0] if _jax.backends_have_started() else None)


def install_where_supported() -> None:
    """Installs the pool if it can, for features that also work on XLA's own allocator."""
    with suppress(UnsupportedError):
        install()


def install_even_if_late() -> None:
    """Installs the pool for a recording, under a JAX that has started. That works on the CPU, but
    XLA then goes on freeing blocks asynchronously, so `install` doesn't offer it for a limit."""
    global _pool
    if not _pool and _jax.backends_have_started():
        with _installing:
            _pool = _pool or Pool(may_be_late=True)


def install_when_jax_starts(
    limit: int | None = None, then: Callable[[], None] | None = None, *, is_optional: bool = False
) -> None:
    """Defers `install`, for a program that has yet to choose its platform or join its peers."""

    def installing(start: Callable[[], Any]) -> Callable[[], Any]:
        def install_first() -> Any:
            if is_optional:
                install_where_supported()
            else:
                install()
            return start()

        return install_first

    def finish() -> None:
        install(limit)
        if then:
            then()

    _when_installed.append(finish)
    _waiting.close()
    _waiting.enter_context(_jax.when_backends_start(installing))


def is_installed() -> bool:
    return _pool is not None


def arena_of(device: jax.Device | None = None) -> Arena:
    return install()._arena(device)


def arenas() -> list[Arena]:
    return list(dict.fromkeys(install()._arenas.values()))


def host_arena_of(device: jax.Device) -> Arena:
    return install()._host_arena(device)


def spill_folder() -> Path:
    return _pool._spill_dir if _pool else Path(tempfile.gettempdir())
