"""Training a detector, as a `Job`."""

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
from .preparation import DetectionData, DetectionOptions, prepare_detection


def train_detector(options: DetectionOptions, memory: MemoryOptions) -> dict[str, Any]:
    """Starts or resumes the run, and returns its summary."""

    def start() -> tuple[Checkpoint, Job]:
        checkpoint, data = prepare_detection(options)
        return checkpoint, DetectionJob(checkpoint, data)

    return run_job(options, memory, start)


class DetectionJob(Job):
    def __init__(self, checkpoint: Checkpoint, data: DetectionData) -> None:
        self._settings = settings = checkpoint.settings
        self.detector, self.loader = detector_of(settings), ImageLoader(data.train, settings)
        self._test_loader = ImageLoader(data.test, settings)
        self.abstract_state = self.detector.abstract_state
        # Pretrained weights are read now, so that a wrong file is refused before any planning.
        self._pretrained = None
        source = settings.detection.pretrained if settings.detection else None
        if source and not checkpoint.arrays:
            like = self.abstract_state.parameters
            self._pretrained = read_pretrained(source, settings.network, like)

    def initial_state(self) -> State:
        """Call it only once: it drops the job's reference to the pretrained weights."""
        pretrained, self._pretrained = self._pretrained, None
        return self.detector.initial_state(self._settings.seed, pretrained)

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test]:
        """Plans a step for each canvas. A budget in percent refers to the first, the largest."""
        steps = {}
        for canvas in self.loader.canvases:
            arguments = self.detector.abstract_arguments(canvas, self.loader.most_objects)
            steps[canvas], memory = memory.planned(
                self.detector.train_step, *arguments, donate_argnums=0
            )
            self.step_plan = self.step_plan or partial(steps[canvas].plan, *arguments)
        predictor = DetectionPredictor(self.detector, self._test_loader, memory)

        def step(state: State, picture: Picture, objects: Objects) -> tuple[State, jax.Array]:
            return steps[picture.pixels.shape[1:]](state, picture, objects)

        def test(checkpoint: Checkpoint) -> dict[str, Any]:
            found = predictor.find(checkpoint)
            result = detector_scores(self._test_loader.examples, found, self._settings.classes)
            by_class = {entry["name"]: entry["average_precision"] for entry in result["classes"]}
            return {
                "image_size": self._settings.image_shape[1],
                "average_precision": by_class,
                "mean_average_precision": result["mean_average_precision"],
            }

        return step, test

    def batches(self, steps: range) -> Iterator[tuple[Picture, Objects]]:
        return self.loader.shuffled(steps)
