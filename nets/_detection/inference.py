"""Runs a trained detector on images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from shoehorn.convert import DataError

from .._training import Checkpoint, MemoryOptions, Settings, load_trained, use_pool
from .data import ImageLoader
from .metrics import Prediction
from .model import BACKBONES, NOTHING, Detector


def load_detector(run: Path) -> Checkpoint:
    use_pool()
    return load_trained(run, of_detector=True)


def detector_of(settings: Settings) -> Detector:
    if settings.network not in BACKBONES:
        raise DataError(f"The run is of the backbone {settings.network}.\nUpgrade Shoehorn.")
    backbone = BACKBONES[settings.network]
    return Detector(backbone, len(settings.classes), settings.recipe, settings.steps)


class DetectionPredictor:
    """A detector's forward pass, planned within the budget for each of the loader's canvases."""

    def __init__(self, detector: Detector, loader: ImageLoader, memory: MemoryOptions) -> None:
        self._loader, self._memory = loader, memory
        self._abstract_state = detector.abstract_state._replace(solver=None)
        self._steps: dict[tuple[int, ...], Any] = {}
        for canvas in loader.canvases:
            state, picture, _ = detector.abstract_arguments(canvas, 1)
            self._steps[canvas], memory = memory.planned(
                detector.detect, state.parameters, state.statistics, picture
            )

    def find(self, checkpoint: Checkpoint) -> Iterator[list[Prediction]]:
        """Yields the objects found in each of the loader's images, best first."""
        parameters, statistics, _ = self._memory.place(checkpoint.restore(self._abstract_state))
        examples, names = self._loader.examples, checkpoint.settings.classes
        shown = tqdm(examples, "detect", unit=" images", leave=False, disable=None)
        for example, picture in zip(shown, self._loader.in_order(), strict=True):
            step = self._steps[picture.pixels.shape[1:]]
            boxes, scores, labels = jax.tree.map(np.array, step(parameters, statistics, picture))
            size = np.tile([example.width, example.height], 2)
            boxes = boxes / np.tile(picture.extent, 2) * size
            yield [
                Prediction(names[label - 1], float(score), tuple(box.tolist()))
                for box, score, label in zip(boxes, scores, labels, strict=True)
                if label != NOTHING
            ]
