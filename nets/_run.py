"""A run of any network: trains it under a budget, saves it, tests it, and leaves a run folder."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from shoehorn.convert import DataError
from shoehorn.profiler import install, profile

from . import _checkpoint
from ._checkpoint import Checkpoint
from ._descent import Descent, DivergedError
from ._memory import Memory
from ._start import Options
from ._state import State

Step = Callable[..., tuple[State, jax.Array]]
Test = Callable[[Checkpoint], dict[str, Any]]
"""Gives what it adds to the summary."""


class Job(Protocol):
    """A model with its data."""

    abstract_state: State

    def initial_state(self) -> State: ...

    def plan(self, memory: Memory) -> tuple[Step, Test]:
        """Within one budget, which becomes the pool's limit."""

    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        """A step's batch depends on the settings and the step's number alone."""


def run(
    options: Options, memory: Memory, start: Callable[[], tuple[Checkpoint, Job]]
) -> dict[str, Any]:
    """Returns the run's summary."""
    with _claiming(options.out):
        checkpoint, job = start()
        if not _is_finished(options.out, checkpoint):
            _Run(options, checkpoint, job).finish(memory)
        return _summary(options.out)


class _Run:
    def __init__(self, options: Options, checkpoint: Checkpoint, job: Job) -> None:
        self._out, self._save_every, self._job = options.out, options.checkpoint_every, job
        self._checkpoint, self._settings = checkpoint, checkpoint.settings
        self._losses, self._earlier_seconds = list(checkpoint.losses), checkpoint.seconds

    def finish(self, memory: Memory) -> None:
        install()
        settings, job = self._settings, self._job

        def initial_state() -> State:
            saved = self._checkpoint
            return memory.place(
                saved.restore(job.abstract_state) if saved.arrays else job.initial_state()
            )

        # Both steps are planned before a refusal could cost any training.
        step, test = job.plan(memory)
        if not self._losses:
            # From now on, the folder is this run's.
            _checkpoint.save(self._out, self._checkpoint)

        with profile(self._out) as recording:
            recording.note(
                **asdict(settings.recipe),
                **(asdict(settings.detection) if settings.detection else {}),
                network=settings.network,
                seed=settings.seed,
                classes=settings.classes,
                policy=memory.policy,
                offload_state=memory.offload_state,
                losses=self._losses,
            )
            step_seconds = self._descend(step, initial_state)
            recording.note(step_seconds=step_seconds, train_seconds=self._checkpoint.seconds)
            recording.note(**test(self._checkpoint))

    def _descend(self, step: Step, initial_state: Callable[[], State]) -> float:
        steps = range(len(self._losses), self._settings.steps)

        def save(state: State) -> None:
            self._save(state, self._earlier_seconds + descent.seconds)

        descent = Descent(step, self._losses, steps.stop, save, self._save_every)
        if not steps:
            # The run was killed in its test. Its report is about a step, so one is run in vain.
            steps, descent = range(1), Descent(step, [], 1, lambda state: None)
        descent.run(initial_state, self._job.batches(steps))
        return descent.step_seconds

    def _save(self, state: State, seconds: float) -> None:
        # The host need not hold two states.
        self._checkpoint = replace(self._checkpoint, arrays={})
        arrays = _checkpoint.copy_to_host(state)
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} holds NaN or infinity", len(self._losses))
        self._checkpoint = replace(
            self._checkpoint, losses=tuple(self._losses), seconds=seconds, arrays=arrays
        )
        _checkpoint.save(self._out, self._checkpoint)


def _summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_bytes())


def _is_finished(run: Path, checkpoint: Checkpoint) -> bool:
    steps = checkpoint.settings.steps
    if len(checkpoint.losses) < steps or not (run / "report.html").exists():
        return False
    summary = _summary(run) if (run / "summary.json").exists() else {}
    score = "mean_average_precision" if checkpoint.settings.detection else "confusion_matrix"
    return score in summary and len(summary["losses"]) == steps


@contextmanager
def _claiming(run: Path) -> Iterator[None]:
    """Keeps a second run out. A folder that was made for nothing is removed again."""
    is_new = not run.exists()
    run.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(run, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise DataError(f"A run is still training in {run}.\nName another --out.") from None
    try:
        shutil.rmtree(run / _checkpoint.UNFINISHED, ignore_errors=True)
        yield
    finally:
        if is_new:
            with suppress(OSError):
                run.rmdir()
        os.close(descriptor)
