"""One order of a step's tasks and messages, which every process follows for its own devices.

It is the one-forward-one-backward schedule of PipeDream-Flush (Narayanan et al., arXiv 2006.09503),
in which a stage holds no more microbatches than there are stages from it to the end. Since all
follow one order, two devices never wait for each other.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._ir import Value, size_of
from .microbatches import SAME
from .roles import Role
from .tasks import COUNT, Send, Task, Tasks

Key = tuple[Value, int]
"""A value and its microbatch, which is 0 for a value of the whole step."""

_LEAST_BUCKET_BYTES = 1 << 20
_BUCKETS = 8


class Run(NamedTuple):
    task: Task
    microbatch: int = 0


class AddUp(NamedTuple):
    """An all-reduce of a stage's totals over the replicas."""

    stage: int
    values: tuple[Value, ...]


Instruction = Run | Send | AddUp


@dataclass(frozen=True)
class Occupancy:
    """The bytes that the program holds on one stage's device, outside its tasks."""

    state: int
    beside: Mapping[Task, int]
    """The most that is live while a task runs, without what that reads."""
    between_tasks: int
    """The most that is live during any message."""
    arrays: int


class Program:
    def __init__(self, tasks: Tasks, replicas: int, microbatches: int) -> None:
        self.tasks, self.roles, self.stages = tasks, tasks.roles, range(len(tasks.backward))
        roles = self.roles
        self._of_microbatch = {
            value
            for op, role in roles.of.items()
            if role is not Role.UPDATE
            for value in op.outputs
        }.difference(roles.totals)
        self._replicas, self._microbatches = replicas, microbatches
        opening, closing = (list(self._in_turn(items)) for items in (tasks.opening, tasks.closing))
        pipeline = _merged([deque(self._turns(stage, microbatches)) for stage in self.stages])
        sums = [own for s in reversed(self.stages) for own in self._sums(s, tasks.totals[s])]
        self.instructions: list[Instruction] = [*opening, *pipeline, *sums, *closing]

        last_use = {
            (stage, key): position
            for position, instruction in enumerate(self.instructions)
            for stage, key in self._touched(instruction)
        }
        self.dying: list[list[tuple[int, Key]]] = [[] for _ in self.instructions]
        results, kept = set(roles.graph.results), set(enumerate(tasks.owners))
        for (stage, key), position in last_use.items():
            is_shown = key[0] in results and (
                stage == self.stages[-1] or key[0] in roles.graph.results[: roles.states]
            )
            if not is_shown and (key[0], stage) not in kept:
                self.dying[position].append((stage, key))

    def key(self, value: Value, microbatch: int) -> Key:
        return value, microbatch if value in self._of_microbatch else 0

    def occupancy(self, stage: int, streamed: frozenset[Value]) -> Occupancy:
        """A message needs a second buffer of its size, on both sides."""
        owned = (leaf for leaf, owner in enumerate(self.tasks.owners) if owner == stage)
        live = {(leaf, 0): self._bytes(leaf) for leaf in owned if leaf not in streamed}
        held = state = between = sum(live.values())
        beside, arrays = dict[Task, int](), len(live)
        on_host = {self.roles.graph.results[leaf] for leaf in streamed}
        for instruction, dying in zip(self.instructions, self.dying, strict=True):
            keys = [key for own, key in self._touched(instruction) if own == stage]
            if keys and isinstance(instruction, Run):
                task = instruction.task
                read = sum(live.get(key, 0) for key in keys[: len(task.reads)])
                beside[task] = max(beside.get(task, 0), held - read)
                held -= sum(live.pop(key, 0) for key in keys[: task.donations])
                new = [self.key(v, instruction.microbatch) for v in task.writes if v not in on_host]
            elif keys:
                size = sum(self._bytes(key[0]) for key in keys)
                absent = sum(self._bytes(key[0]) for key in keys if key not in live)
                between = max(between, held + absent + size)
                new = [key for key in keys if key not in live and key[0] not in streamed]
            else:
                continue
            live |= {key: self._bytes(key[0]) for key in new}
            held += sum(live[key] for key in new)
            arrays = max(arrays, len(live))
            held -= sum(live.pop(key, 0) for own, key in dying if own == stage)
        return Occupancy(state, beside, between, arrays)

    def _bytes(self, value: Value) -> int:
        return size_of(self.roles.held_as(value))

    def _touched(self, instruction: Instruction) -> list[tuple[int, Key]]:
        if isinstance(instruction, Run):
            task, microbatch = instruction
            return [(task.stage, self.key(v, microbatch)) for v in task.reads + task.writes]
        if isinstance(instruction, AddUp):
            return [(instruction.stage, (value, 0)) for value in instruction.values]
        source, target, values, microbatch = instruction
        return [(stage, self.key(v, microbatch)) for stage in (source, target) for v in values]

    def _turns(self, stage: int, microbatches: int) -> Iterator[Run | Send]:
        """Between two stages, both sides put a forward message before a backward one."""
        tasks = self.tasks

        def on(source: int, microbatch: int) -> list[Send]:
            values = tasks.sent_on[source] if source >= 0 and microbatch < microbatches else ()
            return [Send(source, source + 1, values, microbatch)] if values else []

        def back(target: int, microbatch: int) -> list[Send]:
            values = tasks.sent_back[target] if target >= 0 else ()
            return [Send(target + 1, target, values, microbatch)] if values else []

        ahead = min(self.stages[-1] - stage, microbatches)
        yield from on(stage - 1, 0)
        for turn in range(microbatches + ahead):
            if turn < microbatches:
                yield from [Run(task, turn)] if (task := tasks.forward[stage]) else []
                yield from on(stage, turn)
            if turn >= ahead:
                yield from back(stage, turn - ahead)
                yield from [Run(task, turn - ahead)] if (task := tasks.backward[stage]) else []
            yield from on(stage - 1, turn + 1)
            yield from back(stage - 1, turn - ahead) if turn >= ahead else []

    def _in_turn(self, items: Sequence[Task | Send]) -> Iterator[Instruction]:
        for item in items:
            if isinstance(item, Send):
                yield item
            elif item.name == COUNT:
                yield from (Run(item, turn) for turn in range(self._microbatches))
                yield from self._sums(item.stage, item.writes)
            else:
                yield Run(item)

    def _sums(self, stage: int, totals: Sequence[Value]) -> Iterator[AddUp]:
        if self._replicas == 1:
            return
        totals = [total for total in totals if self.roles.reductions[total] != SAME]
        most = max(_LEAST_BUCKET_BYTES, sum(map(self._bytes, totals)) // _BUCKETS)
        bucket, size = list[Value](), 0
        for total in totals:
            if bucket and size + self._bytes(total) > most:
                yield AddUp(stage, tuple(bucket))
                bucket, size = [], 0
            bucket.append(total)
            size += self._bytes(total)
        yield from [AddUp(stage, tuple(bucket))] if bucket else []


def _merged(turns: Sequence[deque[Run | Send]]) -> list[Run | Send]:
    """A message comes once both of its stages have reached it."""
    order: list[Run | Send] = []
    while any(turns):
        done = len(order)
        for own in filter(None, turns):
            head = own[0]
            sides = [own] if isinstance(head, Run) else [turns[head.source], turns[head.target]]
            if all(side[0] == head for side in sides):
                order.append(head)
                for side in sides:
                    side.popleft()
        assert len(order) > done
    return order
