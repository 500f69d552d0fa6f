"""A run of any network: trains it under a budget, saves it, tests it, and leaves a run folder."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from shoehorn.convert import DataError
from shoehorn.convert._system import locked
from shoehorn.profiler import profile

from .budget import MemoryOptions, plan_figures
from .checkpoint import UNFINISHED, Checkpoint, check_place, copy_to_host, save_checkpoint
from .job import Job, Step
from .loop import DivergedError, TrainingLoop
from .options import TrainingOptions
from .processes import SINGLE_PROCESS, ProcessGroup
from .summary import finished_summary


def run_job(
    options: TrainingOptions,
    memory: MemoryOptions,
    start: Callable[[], tuple[Checkpoint, Job]],
    team: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Returns the run's summary."""
    folder = team.folder(options.out)
    with nullcontext() if team.process_id else _claiming(folder):
        checkpoint, job = start()
        # The others would wait for a process that took the run to be finished.
        is_trained = len(checkpoint.losses) == checkpoint.settings.steps
        if (
            team.processes == 1
            and is_trained
            and (summary := finished_summary(folder, checkpoint, team))
        ):
            return summary
        _Run(options, checkpoint, job, team).finish(memory)
        if not (summary := finished_summary(folder, checkpoint, team)):
            raise DataError(
                f"The run is trained and saved, but {folder} has no whole summary and report.\n"
                "Mend what the warning names, and add --resume."
            )
        return summary


class _Run:
    def __init__(
        self, options: TrainingOptions, checkpoint: Checkpoint, job: Job, team: ProcessGroup
    ) -> None:
        self._out, self._save_every = team.folder(options.out), options.checkpoint_every
        self._job, self._team = job, team
        self._checkpoint, self._settings = checkpoint, checkpoint.settings
        self._losses, self._earlier_seconds = list(checkpoint.losses), checkpoint.seconds

    def finish(self, memory: MemoryOptions) -> None:
        settings, job, is_first = self._settings, self._job, not self._team.process_id

        def initial_state() -> Any:
            saved = self._checkpoint
            return job.place(
                saved.restore(job.abstract_state) if saved.arrays else job.initial_state(), memory
            )

        if is_first:
            check_place(self._out)
        # Both steps are planned before a refusal could cost any training.
        step, test = job.plan(memory)
        self._team.check_same(self._checkpoint)
        if is_first and not self._losses:
            # From now on, the folder is this run's.
            save_checkpoint(self._out, self._checkpoint)

        with profile(self._out, needs_pool=False) as recording:
            if recording.peak_bytes is None:
                click.echo(recording, err=True)
                recording.note(**plan_figures(job.step_plan()) if job.step_plan else {})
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

        descent = TrainingLoop(
            step, self._losses, steps.stop, save, self._save_every, self._team.most
        )
        if not steps:
            # The run was killed in its test. Its report is about a step, so one is run in vain.
            steps, descent = range(1), TrainingLoop(step, [], 1, lambda state: None)
        descent.run(initial_state, self._job.batches(steps))
        return descent.step_seconds

    def _save(self, placed: Any, seconds: float) -> None:
        # The host need not hold two states.
        self._checkpoint = replace(self._checkpoint, seconds=seconds, arrays={})
        if (state := self._job.gather(placed)) is None:
            return
        arrays = copy_to_host(state)
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} holds NaN or infinity", len(self._losses))
        self._checkpoint = replace(self._checkpoint, losses=tuple(self._losses), arrays=arrays)
        save_checkpoint(self._out, self._checkpoint)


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
            shutil.rmtree(run / UNFINISHED, ignore_errors=True)
            yield
        finally:
            if is_new:
                with suppress(OSError):
                    run.rmdir()
