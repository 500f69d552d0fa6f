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
from .checkpoint import (
    UNFINISHED,
    Checkpoint,
    copy_to_host,
    refuse_linked_checkpoint,
    save_checkpoint,
)
from .job import Job, Step
from .loop import DivergedError, TrainingLoop
from .options import TrainingOptions
from .processes import SINGLE_PROCESS, ProcessGroup
from .summary import finished_summary


def run_job(
    options: TrainingOptions,
    memory: MemoryOptions,
    start: Callable[[], tuple[Checkpoint, Job]],
    group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Trains and tests a job unless that is done already, and returns the run's summary.

    `start` loads the checkpoint and the data. It is called once the run's folder is locked.
    """
    folder = group.folder(options.out)
    with nullcontext() if group.process_id else _locked_folder(folder):
        checkpoint, job = start()
        is_trained = len(checkpoint.losses) == checkpoint.settings.steps
        # If one of several processes returned early, the others would wait for it for ever.
        if is_trained and group.processes == 1:
            summary = finished_summary(folder, checkpoint, group)
            if summary:
                return summary
        _Run(options, checkpoint, job, group).finish(memory)
        summary = finished_summary(folder, checkpoint, group)
        if not summary:
            raise DataError(
                f"The run is trained and saved, but {folder} has no whole summary and report.\n"
                "Mend what the warning names, and add --resume."
            )
        return summary


class _Run:
    def __init__(
        self, options: TrainingOptions, checkpoint: Checkpoint, job: Job, group: ProcessGroup
    ) -> None:
        self._out, self._save_every = group.folder(options.out), options.checkpoint_every
        self._job, self._group = job, group
        self._checkpoint, self._settings = checkpoint, checkpoint.settings
        self._losses, self._earlier_seconds = list(checkpoint.losses), checkpoint.seconds

    def finish(self, memory: MemoryOptions) -> None:
        """Plans, trains the remaining steps and tests, all but the planning under a recording."""
        settings, job, is_first = self._settings, self._job, not self._group.process_id

        def initial_state() -> Any:
            saved = self._checkpoint
            state = saved.restore(job.abstract_state) if saved.arrays else job.initial_state()
            return job.place(state, memory)

        if is_first:
            refuse_linked_checkpoint(self._out)
        # The test is planned now too, so that a budget too small for it wastes no training.
        step, test = job.plan(memory)
        self._group.check_same(self._checkpoint)
        if is_first and not self._losses:
            # A checkpoint without weights marks the folder as this run's, so that it can resume.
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
            step_seconds = self._train(step, initial_state)
            recording.note(step_seconds=step_seconds, train_seconds=self._checkpoint.seconds)
            recording.note(**job.summary_fields(recording.peak_bytes))
            recording.note(**test(self._checkpoint) if test else {})

    def _train(self, step: Step, initial_state: Callable[[], Any]) -> float:
        """Runs the remaining steps, and returns the median time of one."""
        steps = range(len(self._losses), self._settings.steps)

        def save(placed: Any) -> None:
            self._save(placed, self._earlier_seconds + loop.seconds)

        loop = TrainingLoop(
            step, self._losses, steps.stop, save, self._save_every, self._group.all_max
        )
        if not steps:
            # The run was killed in its test. The report needs a step, so run one and discard it.
            steps, loop = range(1), TrainingLoop(step, [], 1, lambda state: None)
        loop.run(initial_state, self._job.batches(steps))
        return loop.step_seconds

    def _save(self, placed: Any, seconds: float) -> None:
        # Drop the last checkpoint's arrays first, so that host memory never holds two states.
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
def _locked_folder(run: Path) -> Iterator[None]:
    """Makes and locks the run's folder. A new folder that stays empty is removed again."""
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
