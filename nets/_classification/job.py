"""Training a classifier on one device, as a `Job`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._data import DataSet, shuffled_batches
from .._models import State
from .._training import (
    SINGLE_PROCESS,
    Checkpoint,
    Job,
    MemoryOptions,
    ProcessGroup,
    Step,
    Test,
    TrainingOptions,
    run_job,
)
from .inference import Predictor
from .preparation import prepare_classification


def train_classifier(
    options: TrainingOptions,
    memory: MemoryOptions,
    make_job: Callable[[Checkpoint, DataSet], Job],
    group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Starts or resumes the run, and returns its summary."""

    def start() -> tuple[Checkpoint, Job]:
        checkpoint, data = prepare_classification(options)
        return checkpoint, make_job(checkpoint, data)

    return run_job(options, memory, start, group)


class ClassificationJob(Job):
    def __init__(self, checkpoint: Checkpoint, data: DataSet, *, scan_blocks: bool = True) -> None:
        self._settings, self._data = checkpoint.settings, data
        self._model = checkpoint.model(scan_blocks=scan_blocks)
        self.abstract_state = self._model.abstract_state

    def initial_state(self) -> State:
        return self._model.initial_state()

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test | None]:
        model, batch_size = self._model, self._settings.recipe.batch_size
        arguments = model.abstract_arguments(batch_size)
        step, memory = memory.planned(model.train_step, *arguments, donate_argnums=0)
        self.step_plan = partial(step.plan, *arguments)
        return step, self._planned_test(batch_size, memory)

    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        settings = self._settings
        return shuffled_batches(self._data.train, settings.recipe, steps, settings.seed)

    def _planned_test(self, batch_size: int, memory: MemoryOptions) -> Test:
        predictor = Predictor(self._model, batch_size, memory)

        def test(checkpoint: Checkpoint) -> dict[str, Any]:
            confusion = predictor.confusion(checkpoint, self._data.test)
            name = "validation_accuracy" if self._settings.validation else "test_accuracy"
            return {"confusion_matrix": confusion, name: confusion.trace() / confusion.sum()}

        return test
