"""The check before each call that the pool still has the memory that the step was planned for.

JAX picks the executable in C++, so this goes by the largest of those that a function has run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from .. import _jax
from ..pool._bindings import Arena
from ..pool._xla import arenas, is_installed, wait_until
from .executable import Executable

_AMPLE_RUNS = 4
"""With free memory for so many runs, calls needn't take turns."""
_LEAST_BYTES_TO_WAIT_FOR = 64 << 10

_jax.hide_frames(__file__)


class Headroom:
    """What one function's executables need from the pool."""

    def __init__(self) -> None:
        self._needs: dict[Arena, int] = {}
        self._limits: dict[Arena, int] = {}
        """The pool's limits that a step without a budget was planned for."""
        self._obtainable: dict[Arena, int] = {}
        """What each arena could get when a plan was last checked. Asking is too slow for each
        call."""
        self._settled: tuple[Arena, int] | None = None
        """On the CPU: the pool has grown by less than this once a call's temporaries are gone."""
        self._has_timed_out = False
        """A timeout shows that other threads make arrays during calls, so later waits are kept
        short."""
        self._has_run, self._is_in_doubt = False, False

    def note(self, executable: Executable, lowering: _jax.Lowering, *, follows_limit: bool) -> None:
        needs, limits = dict(self._needs), dict(self._limits)
        need = executable.pool_bytes(lowering)
        for arena, sharers in executable.devices.arenas.items():
            needs[arena] = max(needs.get(arena, 0), sharers * need)
            self._obtainable[arena] = arena.obtainable()
            temporary = executable.summary.temporary_bytes
            if executable.devices.is_cpu and temporary >= _LEAST_BYTES_TO_WAIT_FOR:
                # Other threads may make arrays meanwhile.
                size = sharers * (need - temporary) + temporary // 2
                self._settled = arena, max(size, self._settled[1] if self._settled else 0)
            if follows_limit:
                limits[arena] = arena.stats().limit
        self._needs, self._limits, self._has_run = needs, limits, True

    def doubt(self) -> None:
        """Makes the next call check its plan again."""
        self._is_in_doubt = True

    def forget(self) -> None:
        self._needs, self._limits, self._is_in_doubt = {}, {}, False

    def is_enough(self, runs: int = 1) -> bool:
        for arena, need in self._needs.items():
            stats = arena.stats()
            is_replaced = self._limits.get(arena, stats.limit) != stats.limit
            if is_replaced or stats.held + runs * need > min(stats.limit, self._obtainable[arena]):
                return False
        return self._has_run and not self._is_in_doubt

    def is_ample(self) -> bool:
        return self.is_enough(_AMPLE_RUNS)

    def run_to_the_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes the call. On the CPU, it returns only once XLA has freed the working memory."""
        if self._has_run and not self._settled:
            return call(*args, **kwargs)
        before = {arena: arena.stats().held for arena in (arenas() if is_installed() else ())}
        results = call(*args, **kwargs)
        if not self._has_run and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            raise RuntimeError(f"This JAX ran the step without its budget.\n{_jax.SUPPORTED}")
        if self._settled:
            # A library's `jit` may have put the results into the arguments.
            wait_for_pending_work((results, args, kwargs))
            arena, size = self._settled
            is_freed = partial(_holds_at_most, arena, before[arena] + size)
            if not wait_until(is_freed, short_timeout=self._has_timed_out and self.is_ample()):
                self._has_timed_out = True
        return results


def run_one_by_one(executable: Executable, lowering: _jax.Lowering) -> Any:
    """The computation, wrapped so that its runs don't overlap. On a GPU they never do anyway."""
    if executable.devices.is_cuda or not executable.devices.arenas:
        return executable.computation
    headroom = Headroom()
    headroom.note(executable, lowering, follows_limit=False)
    return _jax.around_launches(executable.computation, headroom.run_to_the_end)


def wait_for_pending_work(arguments: Any) -> None:
    """Waits for these arrays on the CPU, where the work that makes them may not have taken its
    memory yet."""
    if is_installed() and jax.default_backend() == "cpu":
        for leaf in jax.tree.leaves(arguments):
            if type(leaf) is _jax.Array and not leaf.is_deleted():
                leaf.block_until_ready()


def _holds_at_most(arena: Arena, size: int) -> bool:
    return arena.stats().held <= size
