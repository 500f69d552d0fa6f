"""Keeps fitted programs on disk, inside JAX's compilation cache, if that is turned on.

An entry has the StableHLO that the passes wrote, for which JAX's own cache has the executable. So a
second process neither plans nor measures.
"""

import contextlib
import hashlib
import os
import pickle
import tempfile
from functools import cache
from pathlib import Path

from .. import _jax
from .device import Devices, register_transfers
from .executable import Executable
from .verify import FitOptions

_FORMAT = 2


class PlanCache:
    """An entry is its checksum, a newline, and a pickle. A damaged one counts as missing."""

    def __init__(self, lowering: _jax.Lowering, devices: Devices, options: FitOptions) -> None:
        self._lowering, self._devices = lowering, devices
        # Processes plan together, so none may skip that.
        self._folder = None if devices.peers else _jax.compilation_cache_folder()
        if not self._folder:
            return
        self._original = lowering.lower(lowering.jaxpr, lowering.options)
        setting = (
            (
                _FORMAT,
                _source_digest(),
                _jax.compiler_version(devices.first),
                devices.first.device_kind,
            ),
            (os.environ.get("XLA_FLAGS"), lowering.options, bool(devices.arenas)),
            (options, options.budget(0, devices)),
            sorted(lowering.absent) if options.offload_state else None,
        )
        self._key = _digest(repr(setting).encode() + _jax.module_of(self._original))
        self._path = self._folder / "shoehorn" / f"program-{self._key.decode()}"

    def has_entry(self) -> bool:
        return bool(self._folder) and os.path.exists(self._path)

    def read(self) -> Executable | None:
        entry = b""
        with contextlib.suppress(OSError):
            entry = self._path.read_bytes() if self._folder else b""
        checksum, _, body = entry.partition(b"\n")
        if not body or checksum != _digest(self._key + body):
            return None
        summary, module = pickle.loads(body)
        devices, lowering = self._devices, self._lowering
        if summary.host_bytes:
            if summary.host_bytes > devices.host_bytes():
                return None
            register_transfers(devices.first)
        computation = lowering.lower(lowering.jaxpr, summary.options)
        _jax.replace_module(computation, module)
        executable = Executable(computation, devices, summary)
        if executable.pool_bytes(lowering) > devices.free_bytes():
            return None
        with devices.tuning_within(devices.live_bytes() + summary.plan.budget_bytes):
            memory = computation.compile().memory_analysis()
        # Without JAX's own entry, XLA may have picked other algorithms.
        return executable if memory.temp_size_in_bytes <= summary.temporary_bytes else None

    def write(self, executable: Executable) -> None:
        """Ignores a cache that is full or read-only, which is no reason to fail a step."""
        summary, computation = executable.summary, executable.computation
        if not self._folder or summary.streamed or summary.is_for_less:
            return
        if not _jax.can_take_module(self._original, computation):
            return
        body = pickle.dumps((summary, _jax.module_of(computation)))
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
                written = Path(scratch, self._path.name)
                written.write_bytes(_digest(self._key + body) + b"\n" + body)
                written.replace(self._path)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


@cache
def _source_digest() -> bytes:
    """A hash of the profiler's source, since other passes would make another plan."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(b"".join(map(Path.read_bytes, sources)))
