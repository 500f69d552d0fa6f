"""Prepares a classifier's run: its settings and data, from the options or a checkpoint."""

import numpy as np

from shoehorn.convert import DataError, read_mean

from .._data import DataSet, data_location, open_data
from .._models import NETWORKS
from .._training import (
    Checkpoint,
    Settings,
    TrainingOptions,
    checkpoint_to_resume,
    mismatch_error,
    total_steps,
    with_new_length,
)


def prepare_classification(options: TrainingOptions) -> tuple[Checkpoint, DataSet]:
    """The checkpoint to start from, which for a new run has no arrays yet, and the data."""
    saved = checkpoint_to_resume(options, "shoehorn train")
    return _resumed(options, saved) if saved else _fresh(options)


def _fresh(options: TrainingOptions) -> tuple[Checkpoint, DataSet]:
    recipe, seed = NETWORKS[options.network].recipe.with_options(options.recipe), options.seed or 0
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
        steps=total_steps(options, len(data.train) // recipe.batch_size),
        seed=seed,
        validation=options.validation or 0,
        data=data_location(options.data),
        fingerprint=fingerprint,
        image_shape=data.image_shape,
        classes=tuple(data.classes),
    )
    mean = read_mean(options.mean, data.image_shape) if options.mean else None
    return Checkpoint(settings, mean), data


def _resumed(options: TrainingOptions, saved: Checkpoint) -> tuple[Checkpoint, DataSet]:
    settings, batch_size = saved.settings, saved.settings.recipe.batch_size
    data = open_data(options.data, settings.network, batch_size, settings.seed)
    found = data.train.fingerprint(), data.image_shape, len(data.classes)
    if found != (settings.fingerprint, settings.image_shape, len(settings.classes)):
        raise mismatch_error(
            options, f"other data than {options.data} holds (from {settings.data})"
        )
    if options.mean:
        mean = read_mean(options.mean, data.image_shape)
        if saved.mean is None or not np.array_equal(mean, saved.mean):
            raise mismatch_error(options, "no mean" if saved.mean is None else "another mean")

    data = data.holding_out(settings.validation) if settings.validation else data
    return with_new_length(options, saved, len(data.train) // batch_size), data
