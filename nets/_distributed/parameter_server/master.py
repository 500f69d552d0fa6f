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

_MOST_REPLACEMENTS_IN_VAIN = 2


class LostError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}\nAdd --resume to go on from the last checkpoint.")


@dataclass
class _Seat:
    """A worker, and its replacements."""

    actor: Any
    failures: int = 0
    """Since its last gradient."""
    is_ready: bool = False
    batch: int | None = None
    version: int = 0
    pushed: Sequence[Any] = ()


class Master:
    def __init__(
        self,
        servers: Sequence[Any],
        hire: Callable[[], tuple[Any, Any]],
        workers: int,
        staleness: int,
    ) -> None:
        """`hire` gives a new worker, and the reference of its preparation."""
        self._servers, self._hire, self._staleness = servers, hire, staleness
        self._waiting: dict[Any, _Seat] = {}
        self._idle: list[_Seat] = []
        self._applying: list[Any] = []
        self._again: list[int] = []
        self._version, self._numbers = 0, count()
        self.plan: dict[str, Any] = {}
        self.ages = Counter[int]()
        self.dropped = self.lost = 0
        self.peak_bytes: int | None = None
        for _ in range(workers):
            self._seat(failures=0)
        # The others join when they are ready, so one that finds no room in Ray holds nothing up.
        while not self._idle:
            self._hear_from_one()

    def load(self, state: State, version: int) -> None:
        self._version, self._numbers = version, count(version)
        shards = sharding.cut(state, len(self._servers))
        with _needing_servers():
            ray.get(
                [server.load.remote(own) for server, own in zip(self._servers, shards, strict=True)]
            )

    def state(self, like: State) -> State:
        with _needing_servers():
            ray.get(self._applying)
            return sharding.join(ray.get([server.state.remote() for server in self._servers]), like)

    def commit(self) -> float:
        """Waits for one more gradient that is fresh enough, and returns its loss."""
        while True:
            self._hand_out()
            if (loss := self._hear_from_one()) is not None:
                return loss

    def _hand_out(self) -> None:
        """More gradients at once than the bound allows would be too old by the time they came."""
        busy = sum(
            seat.is_ready and self._version - seat.version <= self._staleness
            for seat in self._waiting.values()
        )
        for before in range(busy, min(busy + len(self._idle), self._staleness + 1)):
            seat = self._idle.pop(0)
            shards = [server.read.remote(before) for server in self._servers]
            seat.batch = heapq.heappop(self._again) if self._again else next(self._numbers)
            work = seat.actor.work.options(num_returns=1 + len(shards))
            report, *seat.pushed = work.remote(seat.batch, *shards)
            seat.version, self._waiting[report] = self._version, seat

    def _hear_from_one(self) -> float | None:
        (reference,), _ = ray.wait(list(self._waiting))
        seat = self._waiting.pop(reference)
        try:
            answer = ray.get(reference)
        except RayError as error:
            self._replace(seat, error)
            return None
        if isinstance(answer, ValueError):
            raise answer
        self._idle.append(seat)
        if seat.batch is None:
            seat.is_ready, self.plan = True, answer
            return None
        pushed, seat.pushed, seat.failures = seat.pushed, (), 0
        if answer.peak_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, answer.peak_bytes)
        if (age := self._version - seat.version) > self._staleness:
            self.dropped += 1
            heapq.heappush(self._again, seat.batch)
            return None
        with _needing_servers():
            ray.get(self._applying)
        self._applying = [
            s.apply.remote(own, age) for s, own in zip(self._servers, pushed, strict=True)
        ]
        self._version += 1
        self.ages[age] += 1
        return answer.loss

    def _replace(self, seat: _Seat, error: RayError) -> None:
        # A worker also fails when what it was to pull does.
        with _needing_servers():
            ray.get([server.__ray_ready__.remote() for server in self._servers])
        ray.kill(seat.actor)
        self.lost += 1
        if seat.batch is not None:
            heapq.heappush(self._again, seat.batch)
        cause = f" to {error.cause!r}" if isinstance(error, RayTaskError) else ""
        if seat.failures < _MOST_REPLACEMENTS_IN_VAIN:
            _say(f"A worker was lost{cause} after step {self._version:,}. Another is starting.")
            self._seat(seat.failures + 1)
        elif self._waiting or self._idle:
            _say(f"A worker was lost{cause} again and again. The run goes on without it.")
        else:
            raise LostError(f"All workers were lost, and so were their replacements{cause}.")

    def _seat(self, failures: int) -> None:
        actor, prepared = self._hire()
        self._waiting[prepared] = _Seat(actor, failures)


def _say(news: str) -> None:
    tqdm.write(news, sys.stderr)


@contextmanager
def _needing_servers() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause = str(error).strip().splitlines()[0]
        raise LostError(
            f"A parameter server was lost, with its part of the state: {cause}"
        ) from None
