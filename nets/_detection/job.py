"""A detector's run."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from .._models import State
from .._training import Checkpoint, Job, MemoryOptions, Step, Test, run_job
from .data import ImageLoader
from .inference import DetectionPredictor, detector_of
from .metrics import detector_scores
from .model import Objects, Picture, read_pretrained
from .preparation import Data, DetectionOptions, prepare_detection


def train_detector(options: DetectionOptions, memory: MemoryOptions) -> dict[str, Any]:
    """Returns the run's summary."""

    def started() -> tuple[Checkpoint, Job]:
        checkpoint, data = prepare_detection(options)
        return checkpoint, DetectionJob(checkpoint, data)

    return run_job(options, memory, started)


class DetectionJob(Job):
    def __init__(self, checkpoint: Checkpoint, data: Data) -> None:
        self._settings = settings = checkpoint.settings
        self.detector, self.feed = detector_of(settings), ImageLoader(data.train, settings)
        self._test_feed = ImageLoader(data.test, settings)
        self.abstract_state = self.detector.abstract_state
        # Now, so that the wrong file is refused before any planning.
        self._pretrained = None
        if (
            settings.detection
            and (source := settings.detection.pretrained)
            and not checkpoint.arrays
        ):
            like = self.abstract_state.parameters
            self._pretrained = read_pretrained(source, settings.network, like)

    def initial_state(self) -> State:
        """Once, since it gives the pretrained weights away."""
        pretrained, self._pretrained = self._pretrained, None
        return self.detector.initial_state(self._settings.seed, pretrained)

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test]:
        """A share is of the need of the largest canvas, which comes first."""
        steps = {}
        for canvas in self.feed.canvases:
            arguments = self.detector.abstract_arguments(canvas, self.feed.most_objects)
            steps[canvas], memory = memory.planned(
                self.detector.train_step, *arguments, donate_argnums=0
            )
            self.step_plan = self.step_plan or partial(steps[canvas].plan, *arguments)
        finder = DetectionPredictor(self.detector, self._test_feed, memory)

        def step(state: State, picture: Picture, objects: Objects) -> tuple[State, jax.Array]:
            return steps[picture.pixels.shape[1:]](state, picture, objects)

        def test(checkpoint: Checkpoint) -> dict[str, Any]:
            result = detector_scores(
                self._test_feed.examples, finder.find(checkpoint), self._settings.classes
            )
            return {
                "image_size": self._settings.image_shape[1],
                "average_precision": {c["name"]: c["average_precision"] for c in result["classes"]},
                "mean_average_precision": result["mean_average_precision"],
            }

        return step, test

    def batches(self, steps: range) -> Iterator[tuple[Picture, Objects]]:
        return self.feed.shuffled(steps)
