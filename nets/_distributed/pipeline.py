"""Training a classifier on a cluster, with data parallelism over pipelines of stages."""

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
    cluster: ClusterOptions, group: ProcessGroup, options: TrainingOptions, memory: MemoryOptions
) -> dict[str, Any]:
    with group.joined():
        return train_classifier(options, memory, partial(_PipelineJob, cluster, group), group)


class _PipelineJob(ClassificationJob):
    def __init__(
        self, cluster: ClusterOptions, group: ProcessGroup, checkpoint: Checkpoint, data: DataSet
    ) -> None:
        super().__init__(checkpoint, data, scan_blocks=False)
        self._cluster, self._group = cluster, group

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test | None]:
        batch_size = self._settings.recipe.batch_size
        self._split = self._cluster.split(self._model, batch_size, memory, compiles=True)
        self._rows, self._split_dict = self._split.rows, self._split.to_dict()
        budget = self._split_dict["budget_bytes"]
        test = None
        if not self._group.process_id:
            click.echo(f"{self._split}\n", err=True)
            # The test runs on one device, so a model that needed several streams its weights.
            streams = memory.offload_state or self._split.stages > 1
            test_memory = replace(memory, budget=budget, policy="auto", offload_state=streams)
            size = self._split_dict["microbatch_size"]
            try:
                test = self._planned_test(size, test_memory)
            except UnsupportedError:
                test = self._planned_test(size, replace(test_memory, offload_state=False))
        devices_per_process = -(-self._split_dict["devices"] // self._group.processes)
        # A process's CPU devices share one pool, while each GPU has its own.
        self._limit = budget * (devices_per_process if jax.default_backend() == "cpu" else 1)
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

    def summary_fields(self, peak_bytes: int | None) -> dict[str, Any]:
        microbatches = self._split.microbatches * self._split.replicas
        totals = {}
        for name in "offloaded_bytes", "recomputed_ops":
            totals[name] = microbatches * sum(
                plan[name] for plan in self._split_dict["stage_plans"]
            )
        # A process without a pool has no peak, and sends -1.
        gathered = self._group.all_gather([-1 if peak_bytes is None else peak_bytes])
        peaks = [peak for (peak,) in gathered]
        return totals | {
            "split": self._split_dict,
            "budget_bytes": self._limit,
            "jit_bytes": None,
            "process_peak_bytes": None if -1 in peaks else peaks,
        }
