"""`profile`: what the pool really held during a block of code, and during its largest step."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax

from ..pool._arena import Arena, Watch
from ..pool._pool import arenas, cpu_scratch_peak
from ._folder import FORMAT, write_run


@dataclass(frozen=True)
class StepFacts:
    budget_bytes: int
    jit_bytes: int
    offloaded_bytes: int
    recomputed_ops: int


_NO_STEP = {"budget_bytes": None, "jit_bytes": None, "offloaded_bytes": 0, "recomputed_ops": 0}


class Recording:
    def __init__(self) -> None:
        self._watches = [Watch(arena) for arena in arenas()]
        self._samples: list[int] = []
        self._step: tuple[StepFacts, list[int]] | None = None
        self._notes: dict[str, Any] = {}

    @property
    def peak_bytes(self) -> int:
        """The most bytes live at once on a device, with the arrays that were already alive."""
        return max(self._read())

    def note(self, **values: Any) -> None:
        """Adds JSON values to `summary.json`. The report draws `losses` and `confusion_matrix`."""
        self._notes |= values

    def _read(self, *, close: bool = False) -> list[int]:
        if self._watches:
            self._samples = max((watch.read(close=close) for watch in self._watches), key=max)
        if close:
            self._watches = []
        return self._samples

    def _summary(self) -> dict[str, Any]:
        facts, samples = self._step or (None, self._samples)
        backend = jax.default_backend()
        return self._notes | {
            "format": FORMAT,
            "backend": backend,
            "device": jax.local_devices()[0].device_kind,
            "peak_bytes": self.peak_bytes,
            **(asdict(facts) if facts else _NO_STEP),
            "library_scratch_bytes": cpu_scratch_peak() if backend == "cpu" else None,
            "live_bytes": samples,
        }


_recordings: list[Recording] = []


@contextmanager
def profile(folder: str | os.PathLike[str] | None = None) -> Iterator[Recording]:
    """Records a block of code. However it ends, a folder gets `summary.json` and `report.html`."""
    run = None if folder is None else Path(folder).absolute()
    if run:
        run.mkdir(parents=True, exist_ok=True)
    recording = Recording()
    _recordings.append(recording)
    try:
        yield recording
    finally:
        _recordings.remove(recording)
        recording._read(close=True)
        if run:
            write_run(run, recording._summary())


def watching_step(arena: Arena, facts: StepFacts) -> AbstractContextManager[None]:
    """A recording keeps the latest call of the step for which `jax.jit` would need the most."""
    keen = [r for r in _recordings if not r._step or r._step[0].jit_bytes <= facts.jit_bytes]
    return _watching(arena, facts, keen) if keen else nullcontext()


@contextmanager
def _watching(arena: Arena, facts: StepFacts, recordings: list[Recording]) -> Iterator[None]:
    watch = Watch(arena)
    try:
        yield
    finally:
        samples = watch.read(close=True)
        for recording in recordings:
            recording._step = facts, samples
