"""The job whose step is one gradient, committed to the servers."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from typing import Any

import ray

from ..._classification import ClassificationJob
from ..._data import DataSet
from ..._models import State
from ..._training import Checkpoint, MemoryOptions, Step, Test
from .actors import Server, Worker
from .connection import connected
from .master import Master
from .options import WorkerOptions

_WORKERS_PER_SERVER = 4


class ParameterServerJob(ClassificationJob):
    def __init__(
        self, options: WorkerOptions, stack: ExitStack, checkpoint: Checkpoint, data: DataSet
    ) -> None:
        """Ray is shut down when `stack` closes."""
        super().__init__(checkpoint, data)
        self._options, self._stack, self._done = options, stack, len(checkpoint.losses)
        self._without_state = Checkpoint(checkpoint.settings, checkpoint.mean)
        self._servers = options.servers or -(-options.workers // _WORKERS_PER_SERVER)
        self._staleness = 2 * options.workers if options.staleness is None else options.staleness

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test]:
        workers = self._options.workers
        self._stack.enter_context(connected(self._options.ray_address))
        # Workers share the GPUs if there are too few. Ray takes a fraction with four decimals.
        gpus = int(ray.cluster_resources().get("GPU", 0))
        share = 10_000 // -(-workers // gpus) / 10_000 if gpus else 0
        placement = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        server: Any = ray.remote(Server).options(**placement)  # type: ignore[attr-defined]
        worker: Any = ray.remote(Worker).options(**placement, num_gpus=share)  # type: ignore[attr-defined]

        def start_worker() -> tuple[Any, Any]:
            actor = worker.remote()
            return actor, actor.prepare.remote(self._without_state, memory)

        servers = [server.remote(self._settings) for _ in range(self._servers)]
        self._master = Master(servers, start_worker, workers, self._staleness)
        test_memory = replace(memory, budget=memory.budget and self._master.plan["budget_bytes"])
        test = self._planned_test(self._settings.recipe.batch_size, test_memory)
        return (lambda master: (master, master.commit())), test

    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        """Empty batches, since the workers read their own."""
        return repeat((), len(steps))

    def place(self, state: State, memory: MemoryOptions) -> Master:
        self._master.load(state, self._done)
        return self._master

    def gather(self, placed: Master) -> State:
        return placed.state(self.abstract_state)

    def summary_fields(self, peak_bytes: int | None) -> dict[str, Any]:
        master = self._master
        # The test may need the memory that the workers hold.
        self._stack.close()
        counts = master.staleness_counts
        return master.plan | {
            "workers": self._options.workers,
            "servers": self._servers,
            "staleness": self._staleness,
            "staleness_counts": [counts[staleness] for staleness in range(max(counts) + 1)],
            "dropped_gradients": master.dropped,
            "lost_workers": master.lost,
            "worker_peak_bytes": master.peak_bytes,
        }
