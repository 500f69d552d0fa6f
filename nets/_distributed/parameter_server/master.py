"""Hands out batches, and commits each gradient to all servers in one order.

Ray runs an actor's calls in the order that one caller made them. So all servers pass through the
same versions, and a read or a checkpoint sees one version whichever worker dies when. Arrays go
from workers to servers through Ray's store, and never through the master.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from tqdm import tqdm

from ..._models import State
from . import sharding

_MOST_RESTARTS_WITHOUT_PROGRESS = 2


class LostError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}\nAdd --resume to go on from the last checkpoint.")


@dataclass
class _WorkerSlot:
    """A worker and its current batch. Its replacement inherits the count of failures."""

    actor: Any
    failures: int = 0
    """How many workers in this slot were lost since its last gradient."""
    is_ready: bool = False
    batch: int | None = None
    version: int = 0
    """How many updates the parameters had when the worker read them."""
    pushed: Sequence[Any] = ()
    """References to the gradients of its batch, one for each server."""


class Master:
    def __init__(
        self,
        servers: Sequence[Any],
        start_worker: Callable[[], tuple[Any, Any]],
        workers: int,
        staleness: int,
    ) -> None:
        """`start_worker` returns a new actor, and a reference to the result of its `prepare`."""
        self._servers, self._start_worker, self._most_staleness = servers, start_worker, staleness
        self._waiting: dict[Any, _WorkerSlot] = {}
        self._idle: list[_WorkerSlot] = []
        self._applying: list[Any] = []
        self._batches_to_retry: list[int] = []
        self._version, self._batch_numbers = 0, count()
        self.plan: dict[str, Any] = {}
        self.staleness_counts = Counter[int]()
        self.dropped = self.lost = 0
        self.peak_bytes: int | None = None
        for _ in range(workers):
            self._add_worker(failures=0)
        # Training starts with the first ready worker, so one that Ray can't place delays nothing.
        while not self._idle:
            self._handle_next_reply()

    def load(self, state: State, version: int) -> None:
        self._version, self._batch_numbers = version, count(version)
        shards = sharding.shard(state, len(self._servers))
        with _server_loss_is_fatal():
            pairs = zip(self._servers, shards, strict=True)
            ray.get([server.load.remote(shard) for server, shard in pairs])

    def state(self, like: State) -> State:
        with _server_loss_is_fatal():
            ray.get(self._applying)
            return sharding.unshard(
                ray.get([server.state.remote() for server in self._servers]), like
            )

    def commit(self) -> float:
        """Waits for one more gradient that is fresh enough, and returns its loss."""
        while True:
            self._dispatch_batches()
            if (loss := self._handle_next_reply()) is not None:
                return loss

    def _dispatch_batches(self) -> None:
        """Gives batches to idle workers, up to the bound on staleness.

        With more batches in flight, some gradient would be too stale by the time that it came.
        """
        busy = sum(
            slot.is_ready and self._version - slot.version <= self._most_staleness
            for slot in self._waiting.values()
        )
        for updates_ahead in range(busy, min(busy + len(self._idle), self._most_staleness + 1)):
            slot = self._idle.pop(0)
            shards = [server.read.remote(updates_ahead) for server in self._servers]
            if self._batches_to_retry:
                slot.batch = heapq.heappop(self._batches_to_retry)
            else:
                slot.batch = next(self._batch_numbers)
            work = slot.actor.work.options(num_returns=1 + len(shards))
            result, *slot.pushed = work.remote(slot.batch, *shards)
            slot.version, self._waiting[result] = self._version, slot

    def _handle_next_reply(self) -> float | None:
        """Waits for any worker. Returns a loss if its reply was a gradient that was applied."""
        (reference,), _ = ray.wait(list(self._waiting))
        slot = self._waiting.pop(reference)
        try:
            answer = ray.get(reference)
        except RayError as error:
            self._replace(slot, error)
            return None
        if isinstance(answer, ValueError):
            raise answer
        self._idle.append(slot)
        if slot.batch is None:
            slot.is_ready, self.plan = True, answer
            return None
        pushed, slot.pushed, slot.failures = slot.pushed, (), 0
        if answer.peak_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, answer.peak_bytes)
        if (staleness := self._version - slot.version) > self._most_staleness:
            self.dropped += 1
            heapq.heappush(self._batches_to_retry, slot.batch)
            return None
        with _server_loss_is_fatal():
            ray.get(self._applying)
        pairs = zip(self._servers, pushed, strict=True)
        self._applying = [server.apply.remote(shard, staleness) for server, shard in pairs]
        self._version += 1
        self.staleness_counts[staleness] += 1
        return answer.loss

    def _replace(self, slot: _WorkerSlot, error: RayError) -> None:
        # A dead server also fails the workers that read from it, so rule that out first.
        with _server_loss_is_fatal():
            ray.get([server.__ray_ready__.remote() for server in self._servers])
        ray.kill(slot.actor)
        self.lost += 1
        if slot.batch is not None:
            heapq.heappush(self._batches_to_retry, slot.batch)
        cause = f" to {error.cause!r}" if isinstance(error, RayTaskError) else ""
        if slot.failures < _MOST_RESTARTS_WITHOUT_PROGRESS:
            _notify(f"A worker was lost{cause} after step {self._version:,}. Another is starting.")
            self._add_worker(slot.failures + 1)
        elif self._waiting or self._idle:
            _notify(f"A worker was lost{cause} again and again. The run goes on without it.")
        else:
            raise LostError(f"All workers were lost, and so were their replacements{cause}.")

    def _add_worker(self, failures: int) -> None:
        actor, prepared = self._start_worker()
        self._waiting[prepared] = _WorkerSlot(actor, failures)


def _notify(message: str) -> None:
    tqdm.write(message, sys.stderr)


@contextmanager
def _server_loss_is_fatal() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause = str(error).strip().splitlines()[0]
        raise LostError(
            f"A parameter server was lost, with its part of the state: {cause}"
        ) from None
