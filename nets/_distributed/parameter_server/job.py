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

_WORKERS_TO_SERVER = 4


class ParameterServerJob(ClassificationJob):
    def __init__(
        self, crew: WorkerOptions, stack: ExitStack, checkpoint: Checkpoint, data: DataSet
    ) -> None:
        """Ray ends with the stack."""
        super().__init__(checkpoint, data)
        self._crew, self._stack, self._done = crew, stack, len(checkpoint.losses)
        self._about = Checkpoint(checkpoint.settings, checkpoint.mean)
        self._servers = crew.servers or -(-crew.workers // _WORKERS_TO_SERVER)
        self._staleness = 2 * crew.workers if crew.staleness is None else crew.staleness

    def plan(self, memory: MemoryOptions) -> tuple[Step, Test]:
        workers = self._crew.workers
        self._stack.enter_context(connected(self._crew.ray_address))
        # Workers share the GPUs if there are too few. Ray takes a share of one to four places.
        gpus = int(ray.cluster_resources().get("GPU", 0))
        share = 10_000 // -(-workers // gpus) / 10_000 if gpus else 0
        spread = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        server: Any = ray.remote(Server).options(**spread)  # type: ignore[attr-defined]
        worker: Any = ray.remote(Worker).options(**spread, num_gpus=share)  # type: ignore[attr-defined]

        def hire() -> tuple[Any, Any]:
            actor = worker.remote()
            return actor, actor.prepare.remote(self._about, memory)

        servers = [server.remote(self._settings) for _ in range(self._servers)]
        self._master = Master(servers, hire, workers, self._staleness)
        granted = replace(memory, budget=memory.budget and self._master.plan["budget_bytes"])
        test = self._planned_test(self._settings.recipe.batch_size, granted)
        return (lambda master: (master, master.commit())), test

    def batches(self, steps: range) -> Iterable[tuple[Any, ...]]:
        """The workers read their own."""
        return repeat((), len(steps))

    def place(self, state: State, memory: MemoryOptions) -> Master:
        self._master.load(state, self._done)
        return self._master

    def gather(self, placed: Master) -> State:
        return placed.state(self.abstract_state)

    def notes(self, peak_bytes: int | None) -> dict[str, Any]:
        master = self._master
        # The test may need the memory that the workers hold.
        self._stack.close()
        return master.plan | {
            "workers": self._crew.workers,
            "servers": self._servers,
            "staleness": self._staleness,
            "staleness_counts": [master.ages[age] for age in range(max(master.ages) + 1)],
            "dropped_gradients": master.dropped,
            "lost_workers": master.lost,
            "worker_peak_bytes": master.peak_bytes,
        }
