"""A run of any network: trains it under a budget, saves it, tests it, and leaves a run folder."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from shoehorn.convert import DataError
from shoehorn.convert._system import locked
from shoehorn.profiler import profile

from . import _checkpoint
from ._checkpoint import Checkpoint
from ._descent import Descent, DivergedError
from ._memory import Memory, figures_of
from ._start import Options
from ._state import State
from ._team import ALONE, Team
from ._text import run_text

Step = Callable[..., tuple[Any, Any]]
Test = Callable[[Checkpoint], dict[str, Any]]
"""Gives what it adds to the summary."""


class Job(ABC):
    """A model with its data, and the way that its steps are run."""

    abstract_state: State
    step_plan: Callable[[], Any] | None = None
    """Set by `plan`, unless `notes` has the step's figures."""

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def plan(self, memory: Memory) -> tuple[Step, Test | None]:
        """Within one budget, which becomes the pool's limit. Only one process has a test."""

    @abstractmethod
    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        """A step's batch depends on the settings and the step's number alone."""

    def place(self, state: State, memory: Memory) -> Any:
        """From NumPy, as its step takes it."""
        return memory.place(state)

    def gather(self, placed: Any) -> State | None:
        """For a checkpoint, in the process that writes them."""
        return placed

    def notes(self, peak_bytes: int | None) -> dict[str, Any]:
        """What it adds to the summary once it has trained, with this peak."""
        return {}


def run(
    options: Options,
    memory: Memory,
    start: Callable[[], tuple[Checkpoint, Job]],
    team: Team = ALONE,
) -> dict[str, Any]:
    """Returns the run's summary."""
    folder = team.folder(options.out)
    with nullcontext() if team.process_id else _claiming(folder):
        checkpoint, job = start()
        # The others would wait for a process that took the run to be finished.
        is_trained = len(checkpoint.losses) == checkpoint.settings.steps
        if team.processes == 1 and is_trained and (summary := _summary(folder, checkpoint, team)):
            return summary
        _Run(options, checkpoint, job, team).finish(memory)
        if not (summary := _summary(folder, checkpoint, team)):
            raise DataError(
                f"The run is trained and saved, but {folder} has no whole summary and report.\n"
                "Mend what the warning names, and add --resume."
            )
        return summary


class _Run:
    def __init__(self, options: Options, checkpoint: Checkpoint, job: Job, team: Team) -> None:
        self._out, self._save_every = team.folder(options.out), options.checkpoint_every
        self._job, self._team = job, team
        self._checkpoint, self._settings = checkpoint, checkpoint.settings
        self._losses, self._earlier_seconds = list(checkpoint.losses), checkpoint.seconds

    def finish(self, memory: Memory) -> None:
        settings, job, is_first = self._settings, self._job, not self._team.process_id

        def initial_state() -> Any:
            saved = self._checkpoint
            return job.place(
                saved.restore(job.abstract_state) if saved.arrays else job.initial_state(), memory
            )

        if is_first:
            _checkpoint.check_place(self._out)
        # Both steps are planned before a refusal could cost any training.
        step, test = job.plan(memory)
        self._team.check_same(self._checkpoint)
        if is_first and not self._losses:
            # From now on, the folder is this run's.
            _checkpoint.save(self._out, self._checkpoint)

        with profile(self._out, needs_pool=False) as recording:
            if recording.peak_bytes is None:
                click.echo(recording, err=True)
                recording.note(**figures_of(job.step_plan()) if job.step_plan else {})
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
            recording.note(**job.notes(recording.peak_bytes))
            recording.note(**test(self._checkpoint) if test else {})

    def _descend(self, step: Step, initial_state: Callable[[], Any]) -> float:
        steps = range(len(self._losses), self._settings.steps)

        def save(placed: Any) -> None:
            self._save(placed, self._earlier_seconds + descent.seconds)

        descent = Descent(step, self._losses, steps.stop, save, self._save_every, self._team.most)
        if not steps:
            # The run was killed in its test. Its report is about a step, so one is run in vain.
            steps, descent = range(1), Descent(step, [], 1, lambda state: None)
        descent.run(initial_state, self._job.batches(steps))
        return descent.step_seconds

    def _save(self, placed: Any, seconds: float) -> None:
        # The host need not hold two states.
        self._checkpoint = replace(self._checkpoint, seconds=seconds, arrays={})
        if (state := self._job.gather(placed)) is None:
            return
        arrays = _checkpoint.copy_to_host(state)
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} holds NaN or infinity", len(self._losses))
        self._checkpoint = replace(self._checkpoint, losses=tuple(self._losses), arrays=arrays)
        _checkpoint.save(self._out, self._checkpoint)


def _summary(run: Path, checkpoint: Checkpoint, team: Team) -> dict[str, Any] | None:
    """That of the finished run. One that is missing, damaged or of an earlier stretch is None."""
    settings = checkpoint.settings
    score = "mean_average_precision" if settings.detection else "confusion_matrix"
    try:
        summary = json.loads((run / "summary.json").read_bytes())
        # It is sound enough if it has all that the command prints.
        run_text(summary, run, has_budget=True)
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ):
        return None
    is_tested = score in summary or team.process_id
    is_whole = len(summary["losses"]) == settings.steps and (run / "report.html").exists()
    return summary if is_tested and is_whole else None


@contextmanager
def _claiming(run: Path) -> Iterator[None]:
    """Keeps a second run out. A folder that was made for nothing is removed again."""
    is_new = not run.exists()
    run.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(locked(run, wait=False))
        except BlockingIOError:
            raise DataError(f"A run is still training in {run}.\nName another --out.") from None
        try:
            shutil.rmtree(run / _checkpoint.UNFINISHED, ignore_errors=True)
            yield
        finally:
            if is_new:
                with suppress(OSError):
                    run.rmdir()
