"""A classifier's run on a cluster, as replicas of pipelined stages."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from shoehorn.profiler import UnsupportedError, split

from .._classification import ClassificationJob, train_classifier
from .._data import DataSet, shuffled_batches
from .._models import Model, State
from .._training import (
    Checkpoint,
    MemoryOptions,
    ProcessGroup,
    Step,
    Test,
    TrainingOptions,
    use_pool,
)


@dataclass(frozen=True)
class ClusterOptions:
    """The options that go to `split`."""

    cluster: Path
    stages: int | None
    replicas: int | None
    microbatches: int | None

    def split(
        self, model: Model, batch_size: int, memory: MemoryOptions, compiles: bool | None
    ) -> Any:
        return split(
            model.train_step,
            self.cluster,
            *model.abstract_arguments(batch_size),
            budget=memory.budget,
            policy=memory.policy,
            offload_state=memory.offload_state,
            stages=self.stages,
            replicas=self.replicas,
            microbatches=self.microbatches,
            compile=compiles,
        )


def train_pipelined(
    spread: ClusterOptions, team: ProcessGroup, options: TrainingOptions, memory: MemoryOptions
) -> dict[str, Any]:
    with team.joined():
        return train_classifier(options, memory, partial(_PipelineJob, spread, team), team)


class _PipelineJob(ClassificationJob):
    def __init__(
        self, spread: ClusterOptions, team: ProcessGroup, checkpoint: Checkpoint, data: DataSet
    ) -> None:
        super().__init__(checkpoint, data, in_loops=False)
        self._spread, self._team = spread, team

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test | None]:
        batch_size = self._settings.recipe.batch_size
        self._split = self._spread.split(self._model, batch_size, memory, compiles=True)
        self._rows, self._account = self._split.rows, self._split.to_dict()
        budget = self._account["budget_bytes"]
        test = None
        if not self._team.process_id:
            click.echo(f"{self._split}\n", err=True)
            # One device tests, so a model that it can't hold streams through it.
            streams = memory.offload_state or self._split.stages > 1
            alone = replace(memory, budget=budget, policy="auto", offload_state=streams)
            size = self._account["microbatch_size"]
            try:
                test = self._planned_test(size, alone)
            except UnsupportedError:
                test = self._planned_test(size, replace(alone, offload_state=False))
        sharers = -(-self._account["devices"] // self._team.processes)
        self._limit = budget * (sharers if jax.default_backend() == "cpu" else 1)
        use_pool(self._limit)
        return (lambda training, *batch: (training, training(*batch))), test

    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        settings, train = self._settings, self._data.train
        if not len(self._rows):
            # The split leaves this process's devices unused.
            return (train.take(np.arange(0)) for _ in steps)
        return shuffled_batches(train, settings.recipe, steps, settings.seed, self._rows)

    def place(self, state: State, memory: MemoryOptions) -> Any:
        return self._split.start(state)

    def gather(self, placed: Any) -> State | None:
        return placed.state()

    def notes(self, peak_bytes: int | None) -> dict[str, Any]:
        plans, parts = self._account["stage_plans"], self._split.microbatches * self._split.replicas
        counts = "offloaded_bytes", "recomputed_ops"
        peaks = [peak for (peak,) in self._team.each([-1 if peak_bytes is None else peak_bytes])]
        return {name: parts * sum(plan[name] for plan in plans) for name in counts} | {
            "split": self._account,
            "budget_bytes": self._limit,
            "jit_bytes": None,
            "process_peak_bytes": None if -1 in peaks else peaks,
        }
