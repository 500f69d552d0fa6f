"""Runs a trained classifier on a test set, or on picture files."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from shoehorn.convert import DataError, read_picture

from .._data import SYNTHETIC, DataSet, Split, open_data, ordered_batches
from .._models import Model
from .._training import Checkpoint, MemoryOptions, Settings, load_trained, use_pool


class Predictor:
    """A model's forward pass, planned within the budget for one batch size."""

    def __init__(self, model: Model, batch_size: int, memory: MemoryOptions) -> None:
        self._batch_size, self._memory = batch_size, memory
        state, images, _ = model.abstract_arguments(batch_size)
        self._abstract_state = state._replace(solver=None)
        self._step, _ = memory.planned(
            model.probabilities, state.parameters, state.statistics, images
        )

    def probabilities(
        self, checkpoint: Checkpoint, batches: Iterable[NDArray[np.uint8]]
    ) -> Iterator[NDArray[np.float32]]:
        parameters, statistics, _ = self._memory.place(checkpoint.restore(self._abstract_state))
        for images in batches:
            yield np.array(self._step(parameters, statistics, images))

    def confusion(self, checkpoint: Checkpoint, split: Split) -> NDArray[np.int64]:
        """The confusion matrix, with a row for each true class."""
        batches = (images for images, _ in ordered_batches(split, self._batch_size))
        total = -(-len(split) // self._batch_size)
        shown = tqdm(batches, "test", total, unit=" batches", leave=False, disable=None)
        predicted = [batch.argmax(1) for batch in self.probabilities(checkpoint, shown)]
        confusion = np.zeros((len(checkpoint.settings.classes),) * 2, np.int64)
        np.add.at(confusion, (split.labels, np.concatenate(predicted)[: len(split)]), 1)
        return confusion


def load_classifier(run: Path) -> Checkpoint:
    use_pool()
    return load_trained(run, of_detector=False)


def evaluate_classifier(
    checkpoint: Checkpoint, data: str | None, batch_size: int | None, memory: MemoryOptions
) -> NDArray[np.int64]:
    """The confusion matrix on the test split of `data`, or of the data that the run trained on."""
    settings = checkpoint.settings
    if not data and settings.data != SYNTHETIC and not Path(settings.data).is_dir():
        raise DataError(f"The run's data is no longer in {settings.data}.\nName it with --data.")
    data = data or settings.data
    opened = open_data(data, settings.network, settings.recipe.batch_size, settings.seed)
    _check_compatible(settings, opened, data)
    batch_size = min(batch_size or settings.recipe.batch_size, len(opened.test))
    return Predictor(checkpoint.model(), batch_size, memory).confusion(checkpoint, opened.test)


def classify_pictures(
    checkpoint: Checkpoint, paths: Sequence[Path], batch_size: int | None, memory: MemoryOptions
) -> NDArray[np.float32]:
    """For each picture, the probability of each class."""
    settings = checkpoint.settings
    size = min(batch_size or settings.recipe.batch_size, len(paths))
    read = partial(read_picture, shape=settings.image_shape)
    with ThreadPoolExecutor() as threads:

        def batches() -> Iterator[NDArray[np.uint8]]:
            for start in range(0, len(paths), size):
                images = list(threads.map(read, paths[start : start + size]))
                yield np.resize(np.stack(images), (size, *settings.image_shape))

        predictor = Predictor(checkpoint.model(), size, memory)
        return np.concatenate(list(predictor.probabilities(checkpoint, batches())))[: len(paths)]


def _check_compatible(settings: Settings, data: DataSet, name: str) -> None:
    mend = "Name data that was converted as the run's was."
    if data.image_shape != settings.image_shape:
        theirs, ours = ("x".join(map(str, s)) for s in (data.image_shape, settings.image_shape))
        raise DataError(f"{name} has {theirs} images, and the run was trained on {ours}.\n{mend}")
    if len(data.classes) > len(settings.classes):
        raise DataError(
            f"{name} has {len(data.classes):,} classes, and the run was trained on "
            f"{len(settings.classes):,}.\n{mend}"
        )
    for label, (theirs, ours) in enumerate(zip(data.classes, settings.classes, strict=False)):
        # Without a classes.txt, each is named by its number.
        if theirs != ours and str(label) not in (theirs, ours):
            raise DataError(f"Class {label} is {theirs} in {name}, and {ours} in the run.\n{mend}")
