"""What a schedule is made of, and how long each tensor in one lives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from .graph import Graph, Op, Value
from .primitives import CHEAP


@dataclass(frozen=True, eq=False)
class Group:
    """A fusion group: an operation whose outputs exist in memory, and the cheap ones before it."""

    ops: tuple[Op, ...]
    reads: tuple[Value, ...]
    """This includes the donated arguments that the group overwrites."""
    writes: tuple[Value, ...]
    algorithm: int = 0
    """For a convolution, the index of its algorithm. The fastest is 0."""

    @property
    def main(self) -> Op:
        """The operation that the group is named after: its last, or for a tile that is added to a
        total, the one that made the tile."""
        last = self.ops[-1]
        same_tile = [op for op in self.ops[-3:] if last.tile and op.tile == last.tile]
        return next((op for op in same_tile if op.name not in CHEAP), last)


class Move(Enum):
    OFFLOAD = auto()
    """Starts the copy to the host."""
    RELEASE = auto()
    """Waits for that copy, after which the device's block may go."""
    PREFETCH = auto()
    """Takes a new block and starts the copy back."""
    AWAIT = auto()
    """Waits for that copy."""


@dataclass(frozen=True, eq=False)
class Copy:
    move: Move
    value: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return () if self.move is Move.PREFETCH else (self.value,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.value,) if self.move is Move.PREFETCH else ()


Action = Group | Copy
Schedule = Sequence[Action]
"""An action reads the latest writing of a value, so one that is written again was dropped."""


@dataclass(slots=True)
class Tensor:
    """One writing of a value. It is live from `first` to `last`, both included."""

    value: Value
    first: int
    last: int
    earlier: "Tensor | None" = field(default=None, repr=False)


def tensors_of(graph: Graph, schedule: Schedule) -> list[Tensor]:
    """Liveness analysis. A result that stays on the device lives to one past the end."""
    tensors: list[Tensor] = []
    latest: dict[Value, Tensor] = {}
    for position, action in enumerate(schedule):
        for value in action.reads:
            if value in latest:
                latest[value].last = position
        for value in action.writes:
            latest[value] = Tensor(value, position, position, latest.get(value))
            tensors.append(latest[value])
    for value in graph.results:
        if value not in graph.stored:
            latest[value].last = len(schedule)
    return tensors


def live_bytes(graph: Graph, tensors: Iterable[Tensor], length: int) -> NDArray[np.int64]:
    """The bytes of these tensors during each action."""
    changes, sizes = [0] * (length + 2), graph.new_bytes
    for tensor in tensors:
        changes[tensor.first] += sizes[tensor.value]
        changes[tensor.last + 1] -= sizes[tensor.value]
    return np.cumsum(changes[:length], dtype=np.int64)


def make_group(graph: Graph, ops: Iterable[Op], writes: Sequence[Value]) -> Group:
    ops = tuple(dict.fromkeys(ops))
    made = {value for op in ops for value in op.outputs}
    donated = [graph.in_place[value] for value in writes if value in graph.in_place]
    reads = [value for op in ops for value in op.inputs if value not in made]
    return Group(ops, tuple(dict.fromkeys(donated + reads)), tuple(writes))


def read_write_bytes(graph: Graph, group: Group) -> int:
    return sum(graph.new_bytes[value] for value in group.reads + group.writes)
