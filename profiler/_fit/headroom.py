"""The check before each call that the pool still has the memory that the step was planned for.

JAX picks the executable in C++, so this goes by the largest of those that a function has run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from .. import _jax
from ..pool._arena import Arena
from ..pool._pool import arenas, is_installed
from .executable import Executable, wait_until

_AMPLE_RUNS = 4
"""With memory for so many, calls needn't take turns."""


class Headroom:
    def __init__(self) -> None:
        self._needs: dict[Arena, int] = {}
        self._limits: dict[Arena, int] = {}
        """Those that a step without a budget was planned for."""
        self._lasting: dict[Arena, int] = {}
        """On the CPU, the most that a call leaves there."""
        self._has_run, self._is_in_doubt = False, False

    def note(self, executable: Executable, lowering: _jax.Lowering, *, follows_limit: bool) -> None:
        needs, limits = dict(self._needs), dict(self._limits)
        need = executable.pool_bytes(lowering)
        for arena, sharers in executable.devices.arenas.items():
            needs[arena] = max(needs.get(arena, 0), sharers * need)
            if not executable.devices.is_gpu:
                own = sharers * (need - executable.summary.temporary_bytes)
                self._lasting = {arena: max(self._lasting.get(arena, 0), own)}
            if follows_limit:
                limits[arena] = arena.stats().limit
        self._needs, self._limits, self._has_run = needs, limits, True

    def doubt(self) -> None:
        """The next call looks at its plan again."""
        self._is_in_doubt = True

    def forget(self) -> None:
        self._needs, self._limits, self._is_in_doubt = {}, {}, False

    def is_enough(self, runs: int = 1) -> bool:
        for arena, need in self._needs.items():
            stats = arena.stats()
            is_replaced = self._limits.get(arena, stats.limit) != stats.limit
            if is_replaced or stats.held + runs * need > stats.limit:
                return False
        return self._has_run and not self._is_in_doubt

    def is_ample(self) -> bool:
        return self.is_enough(_AMPLE_RUNS)

    def run_to_the_end(self, call: Callable[[], Any]) -> Any:
        """On the CPU, a call whose arguments aren't ready runs on another thread, which frees its
        working memory only a moment after its results are ready. What follows may need that."""
        before = {arena: arena.stats().held for arena in (arenas() if is_installed() else ())}
        results = call()
        if not self._has_run and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            raise RuntimeError(f"This JAX ran the step without its budget.\n{_jax.SUPPORTED}")
        if self._lasting and not self.is_ample():
            jax.block_until_ready(results)
            for arena, lasting in self._lasting.items():
                wait_until(partial(_holds_at_most, arena, before[arena] + lasting))
        return results


def wait_for_pending_work(arguments: Any) -> None:
    """On the CPU, the work that makes them may not even have taken its memory yet."""
    if is_installed() and jax.default_backend() == "cpu":
        jax.block_until_ready(arguments)


def _holds_at_most(arena: Arena, size: int) -> bool:
    return arena.stats().held <= size
