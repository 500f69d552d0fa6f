"""Where a run starts from: its options, or the checkpoint that it resumes."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shoehorn.convert import DataError, read_mean

from . import _checkpoint, _data
from ._checkpoint import Checkpoint, Settings
from ._networks import NETWORKS

SYNTHETIC = "synthetic"
_MOST_STEPS = 2**31 - 1
_NAMES_IN_RUN = _checkpoint.FILE, "summary.json", "report.html", "recording"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `shoehorn train`. What wasn't given is None."""

    network: str
    data: str
    out: Path
    recipe: Mapping[str, Any]
    """The fields that were given."""
    mean: Path | None
    epochs: int | None
    steps: int | None
    seed: int | None
    validation: float | None
    resume: bool
    checkpoint_every: int | None


def start(options: Options) -> tuple[Checkpoint, _data.DataSet]:
    """Of a classifier."""
    saved = to_resume(options, "shoehorn train")
    return _resumed(options, saved) if saved else _fresh(options)


def to_resume(options: Options, command: str) -> Checkpoint | None:
    """Refuses a folder with a run that this command isn't to go on with."""
    out, can_resume = options.out, (options.out / _checkpoint.FILE).exists()
    if options.resume and can_resume:
        saved = _checkpoint.load(out)
        if saved.settings.command != command:
            raise differs(options, saved.settings.command)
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


def check_unchanged(options: Options, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if value is not None and value != stored[name]:
            raise differs(options, f"the {name.replace('_', ' ')} {stored[name]}, not {value}")


def open_data(data: str, network: str, batch_size: int, seed: int) -> _data.DataSet:
    if data != SYNTHETIC:
        return _data.open_folder(Path(data))
    own = NETWORKS[network]
    return _data.synthetic(own.image_shape, own.classes, batch_size, seed)


def _fresh(options: Options) -> tuple[Checkpoint, _data.DataSet]:
    recipe, seed = NETWORKS[options.network].recipe.changed(options.recipe), options.seed or 0
    data = open_data(options.data, options.network, recipe.batch_size, seed)
    if len(data.classes) < 2:
        raise DataError(
            f"{options.data} has only one class, so there is nothing to tell apart.\n"
            "Check the labels that it was converted with."
        )
    fingerprint = data.train.fingerprint()
    data = data.holding_out(options.validation) if options.validation else data
    if len(data.train) < recipe.batch_size:
        raise DataError(
            f"{options.data} has {len(data.train):,} training images, which don't fill a batch of "
            f"{recipe.batch_size:,}.\nLower --batch-size."
        )
    if recipe.crop >= (side := min(data.image_shape[1:])):
        raise DataError(
            f"--crop {recipe.crop} would shift images with a side of {side} out of sight.\n"
            "It is the most pixels to shift by, such as 4, and not the size to cut out."
        )
    settings = Settings(
        network=options.network,
        recipe=recipe,
        steps=length(options, len(data.train) // recipe.batch_size),
        seed=seed,
        validation=options.validation or 0,
        data=place_of(options.data),
        fingerprint=fingerprint,
        image_shape=data.image_shape,
        classes=tuple(data.classes),
    )
    mean = read_mean(options.mean, data.image_shape) if options.mean else None
    return Checkpoint(settings, mean), data


def _resumed(options: Options, saved: Checkpoint) -> tuple[Checkpoint, _data.DataSet]:
    settings, batch_size = saved.settings, saved.settings.recipe.batch_size
    data = open_data(options.data, settings.network, batch_size, settings.seed)
    found = data.train.fingerprint(), data.image_shape, len(data.classes)
    if found != (settings.fingerprint, settings.image_shape, len(settings.classes)):
        raise differs(options, f"other data than {options.data} holds (from {settings.data})")
    if options.mean:
        mean = read_mean(options.mean, data.image_shape)
        if saved.mean is None or not np.array_equal(mean, saved.mean):
            raise differs(options, "no mean" if saved.mean is None else "another mean")

    data = data.holding_out(settings.validation) if settings.validation else data
    return continued(options, saved, len(data.train) // batch_size), data


def continued(options: Options, saved: Checkpoint, each_epoch: int) -> Checkpoint:
    """With the length and the data's place that were given now."""
    settings = saved.settings
    steps = length(options, each_epoch) if options.steps or options.epochs else settings.steps
    if steps < len(saved.losses):
        raise DataError(
            f"{options.out} has done {len(saved.losses):,} steps, which is more than {steps:,}.\n"
            "--steps and --epochs count from the run's start: raise the number, or leave it out."
        )
    return replace(saved, settings=replace(settings, steps=steps, data=place_of(options.data)))


def length(options: Options, each_epoch: int, usual_epochs: int = 1) -> int:
    steps = options.steps or (options.epochs or usual_epochs) * each_epoch
    if steps > _MOST_STEPS:
        raise DataError(
            f"That is {steps:,} steps, and the limit is {_MOST_STEPS:,}.\nLower --epochs."
        )
    return steps


def place_of(data: str) -> str:
    return data if data == SYNTHETIC else str(Path(data).absolute())


def differs(options: Options, what: str) -> DataError:
    return DataError(
        f"{options.out} was started with {what}.\n"
        "Resume it as it was started, or name another --out."
    )
