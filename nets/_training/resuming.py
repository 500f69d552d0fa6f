"""Where a run starts from: its options, or the checkpoint that it resumes."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from shoehorn.convert import DataError

from .._data import data_location
from .checkpoint import CHECKPOINT_FILE, Checkpoint, load_checkpoint
from .options import TrainingOptions, total_steps

_NAMES_IN_RUN = CHECKPOINT_FILE, "summary.json", "report.html", "recording"


def checkpoint_to_resume(options: TrainingOptions, command: str) -> Checkpoint | None:
    """The checkpoint in `--out`, or None for a new run.

    Raises if the folder holds a run that wasn't asked to resume, or was started with other options.
    """
    out, can_resume = options.out, (options.out / CHECKPOINT_FILE).exists()
    if options.resume and can_resume:
        saved = load_checkpoint(out)
        if saved.settings.command != command:
            raise mismatch_error(options, saved.settings.command)
        stored = asdict(saved.settings) | asdict(saved.settings.recipe)
        given = {name: getattr(options, name) for name in ("network", "seed", "validation")}
        check_unchanged(options, stored, {**given, **options.recipe})
        return saved
    if can_resume:
        raise DataError(
            f"{out} already holds a run.\nName another --out, or add --resume to go on with it."
        )
    if found := [name for name in _NAMES_IN_RUN if os.path.lexists(out / name)]:
        raise DataError(
            f"{out} already holds a run without a checkpoint to resume, or files of your own: "
            f"{', '.join(found)}.\nName another --out, or move them away."
        )
    return None


def check_unchanged(
    options: TrainingOptions, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    for name, value in given.items():
        if value is not None and value != stored[name]:
            raise mismatch_error(
                options, f"the {name.replace('_', ' ')} {stored[name]}, not {value}"
            )


def with_new_length(
    options: TrainingOptions, saved: Checkpoint, steps_per_epoch: int
) -> Checkpoint:
    """The checkpoint with the `--steps` or `--epochs`, and the `--data`, that were given now."""
    settings = saved.settings
    steps = (
        total_steps(options, steps_per_epoch) if options.steps or options.epochs else settings.steps
    )
    if steps < len(saved.losses):
        raise DataError(
            f"{options.out} has done {len(saved.losses):,} steps, which is more than {steps:,}.\n"
            "--steps and --epochs count from the run's start: raise the number, or leave it out."
        )
    return replace(saved, settings=replace(settings, steps=steps, data=data_location(options.data)))


def mismatch_error(options: TrainingOptions, what: str) -> DataError:
    return DataError(
        f"{options.out} was started with {what}.\n"
        "Resume it as it was started, or name another --out."
    )
