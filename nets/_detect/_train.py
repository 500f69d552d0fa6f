"""A detector's run."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from .._checkpoint import Checkpoint
from .._memory import Memory
from .._run import Job, Step, Test, run
from .._state import State
from ._detector import Picture
from ._feed import Feed
from ._finder import Finder, detector_of
from ._precision import scores
from ._pretrained import read_pretrained
from ._start import Data, Options, start
from ._targets import Objects


def train(options: Options, memory: Memory) -> dict[str, Any]:
    """Returns the run's summary."""

    def started() -> tuple[Checkpoint, Job]:
        checkpoint, data = start(options)
        return checkpoint, DetectionJob(checkpoint, data)

    return run(options, memory, started)


class DetectionJob(Job):
    def __init__(self, checkpoint: Checkpoint, data: Data) -> None:
        self._settings = settings = checkpoint.settings
        self.detector, self.feed = detector_of(settings), Feed(data.train, settings)
        self._test_feed = Feed(data.test, settings)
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

    def plan(self, memory: Memory) -> tuple[Step, Test]:
        """A share is of the need of the largest canvas, which comes first."""
        steps = {}
        for canvas in self.feed.canvases:
            arguments = self.detector.abstract_arguments(canvas, self.feed.most_objects)
            steps[canvas], memory = memory.planned(
                self.detector.train_step, *arguments, donate_argnums=0
            )
            self.step_plan = self.step_plan or partial(steps[canvas].plan, *arguments)
        finder = Finder(self.detector, self._test_feed, memory)

        def step(state: State, picture: Picture, objects: Objects) -> tuple[State, jax.Array]:
            return steps[picture.pixels.shape[1:]](state, picture, objects)

        def test(checkpoint: Checkpoint) -> dict[str, Any]:
            result = scores(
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
