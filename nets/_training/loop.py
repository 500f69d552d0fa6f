"""The training loop: runs any step, collects its losses, and decides when to save a checkpoint."""

import math
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from tqdm import tqdm

from .._layers import Tree

_LEAST_SECONDS_BETWEEN_SAVES = 30
# Slow saves come less often, so that they take at most this share of the time.
_SHARE_FOR_SAVING = 0.02
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class DivergedError(ValueError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"Training diverged: {what} at step {step:,}.\n"
            "Start again with a lower --rate, some --warmup or a --clip."
        )


class StoppedError(Exception):
    """A signal ended the run, once it was saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"Stopped after step {step:,}. Add --resume to go on.")
        self.signal_number = signal_number


class TrainingLoop:
    def __init__(
        self,
        step: Callable[..., tuple[Tree, jax.Array]],
        losses: list[float],
        steps: int,
        save: Callable[[Tree], None],
        save_every: int | None = None,
        max_over_processes: Callable[[list[int]], list[int]] = list,
    ) -> None:
        """`losses` holds those of the steps already done. The loop appends until it has `steps`.

        `max_over_processes` is how all processes agree to stop or save after the same step.
        """
        self._step, self._losses, self._steps = step, losses, steps
        self._save, self._save_every, self._max_over_processes = (
            save,
            save_every,
            max_over_processes,
        )
        self._pending: deque[jax.Array] = deque()
        self._durations: list[float] = []
        self._last_end = self._next_save = 0.0

    @property
    def seconds(self) -> float:
        """The total time of this loop's steps, without the time spent saving."""
        return sum(self._durations)

    @property
    def step_seconds(self) -> float:
        """The median time of a step, without the first, which warms up."""
        return statistics.median(self._durations[1:] or self._durations)

    def run(self, initial_state: Callable[[], Tree], batches: Iterable[tuple[Any, ...]]) -> None:
        """Runs a step on each batch, and always saves after the last.

        The state comes from a function, so that no caller holds it and its memory can be freed.
        """
        state, done = initial_state(), len(self._losses)
        # A GPU gets its next step before we wait for the last one's loss.
        lag = 0 if jax.default_backend() == "cpu" else 1
        self._last_end = time.perf_counter()
        self._next_save = self._last_end + _LEAST_SECONDS_BETWEEN_SAVES
        bar = tqdm(initial=done, total=self._steps, unit=" steps", leave=False, disable=None)
        with bar, _postponed_signals() as stops:
            for batch in batches:
                state, loss = self._step(state, *batch)
                if lag and isinstance(loss, jax.Array):
                    loss.copy_to_host_async()
                self._pending.append(loss)
                done += 1
                requests = [stops[0] if stops else 0, self._is_time_to_save(done)]
                stop, saves = self._max_over_processes(requests)
                if stop or saves:
                    self._collect_losses(0, bar)
                    self._save_now(state)
                    if stop:
                        raise StoppedError(stop, done)
                self._collect_losses(lag, bar)

    def _is_time_to_save(self, done: int) -> bool:
        if done == self._steps:
            return True
        if self._save_every:
            return done % self._save_every == 0
        return self._last_end > self._next_save

    def _save_now(self, state: Tree) -> None:
        self._save(state)
        start, self._last_end = self._last_end, time.perf_counter()
        pause = (self._last_end - start) / _SHARE_FOR_SAVING
        self._next_save = self._last_end + max(_LEAST_SECONDS_BETWEEN_SAVES, pause)

    def _collect_losses(self, in_flight: int, bar: "tqdm[Any]") -> None:
        """Waits for all but the last `in_flight` steps, and records their losses and times."""
        while len(self._pending) > in_flight:
            loss = float(self._pending.popleft())
            self._losses.append(loss)
            start, self._last_end = self._last_end, time.perf_counter()
            self._durations.append(self._last_end - start)
            if not math.isfinite(loss):
                kind = "NaN" if math.isnan(loss) else "infinite"
                raise DivergedError(f"the loss is {kind}", len(self._losses))
            if not bar.disable:
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.update()


@contextmanager
def _postponed_signals() -> Iterator[list[int]]:
    """Collects SIGINT or SIGTERM in a list, so that the loop can save first.

    A second signal acts at once.
    """
    stops: list[int] = []
    earlier = {
        n: signal.getsignal(n) for n in _STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN
    }

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def postpone(number: int, _: object) -> None:
        stops.append(number)
        restore()

    for number in earlier:
        signal.signal(number, postpone)
    try:
        yield stops
    finally:
        restore()
