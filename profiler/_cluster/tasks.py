"""Cuts the layers into stages, and each stage into the tasks that are compiled for its device."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from .._ir import Op, Value, needed_ops
from .layers import Layers
from .roles import Counting, Role, Roles

COUNT = "count"
"""The name of a task that runs for each microbatch before the pipeline starts."""

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    stage: int
    ops: tuple[Op, ...]
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    donations: int
    """So many of its first reads are donated to its first writes."""


class Send(NamedTuple):
    source: int
    target: int
    values: tuple[Value, ...]
    microbatch: int = 0


@dataclass(frozen=True, eq=False)
class Tasks:
    roles: Roles
    owners: Sequence[int]
    """The stage of each leaf of the state."""
    opening: Sequence[Task | Send]
    forward: Sequence[Task | None]
    backward: Sequence[Task | None]
    repeated_ops: Sequence[int]
    """How many operations of each stage's forward pass its backward task runs again."""
    sent_on: Sequence[tuple[Value, ...]]
    """From each stage to the next, for each microbatch."""
    sent_back: Sequence[tuple[Value, ...]]
    """To each stage from the next."""
    totals: Sequence[tuple[Value, ...]]
    closing: Sequence[Task | Send]


def make_tasks(
    layers: Layers, cuts: Sequence[int], repeats: Sequence[bool], replicas: int, microbatches: int
) -> Tasks:
    """A stage that `repeats` runs its forward pass again, in place of keeping its values."""
    return _Cutter(layers, cuts, microbatches).tasks(
        repeats, is_one_part=replicas * microbatches == 1
    )


class _Cutter:
    def __init__(self, layers: Layers, cuts: Sequence[int], microbatches: int) -> None:
        self._layers, self._roles, self._graph = layers, layers.roles, layers.roles.graph
        self._stages, self._adds_up = range(len(cuts) - 1), microbatches > 1
        stage_of = (np.searchsorted(cuts, range(len(layers)), "right") - 1).tolist()
        self._owners = [stage_of[layer] for layer in layers.owners]
        self._updates = {op: stage_of[layer] for op, layer in layers.updates.items()}
        state_scalars = layers.state_scalars if len(self._stages) > 1 else {}
        self._state_scalars = {op: stage_of[layer] for op, layer in state_scalars.items()}
        self._groups = {n: stage_of[layer] for n, layer in layers.groups.items() if layers.role(n)}
        self._made_in = {value: at for group, at in self._groups.items() for value in group.writes}
        self._old = dict(zip(self._graph.results, self._roles.state, strict=False))

    def tasks(self, repeats: Sequence[bool], *, is_one_part: bool) -> Tasks:
        sent_on, sent_back = self._sent_for_each_microbatch()
        totals = _grouped((self._made_in[total], total) for total in self._roles.totals)
        passes = self._passes()
        exchanges, shares, last_ops, results = self._exchanges()
        receivers = {send.target for sends in exchanges.values() for send in sends}
        forward, backward = list[Task | None](), list[Task | None]()
        repeated = [0 for _ in self._stages]
        for stage in self._stages:
            first, second = passes[stage, False], passes[stage, True]
            passed_back = self._made(stage, sent_back[stage - 1] if stage else ())
            writes = [*totals[stage], *passed_back]
            if is_one_part and stage not in receivers:
                # Each gradient can then go into its update as soon as it is made.
                leaving = [v for s in exchanges[0] if s.source == stage for v in s.values]
                writes = [*passed_back, *leaving, *results.pop(stage, ())]
                second = [*second, *last_ops.pop(stage, ())]
                shares.pop((0, stage), None)
            if stage == self._stages[-1]:
                second = [*first, *second]
            elif repeats[stage]:
                read = (value for op in second for value in op.inputs)
                again = needed_ops(self._ordered(first), read, effects=False)
                second, repeated[stage] = [*again, *second], len(again)
            backward.append(task := self._task("backward", stage, second, writes))
            if stage != self._stages[-1]:
                own = [*(task.reads[task.donations :] if task else ()), *sent_on[stage]]
                forward.append(self._task("forward", stage, first, self._made(stage, own)))

        closing: list[Task | Send | None] = []
        for level in sorted(exchanges):
            closing += [self._task("share", s, (), shares[level, s]) for s in self._stages]
            closing += exchanges[level]
        closing += [self._task("update", s, last_ops[s], results[s]) for s in self._stages]
        rest = [task for task in (*forward, *backward, *closing) if isinstance(task, Task)]
        return Tasks(
            self._roles,
            self._owners,
            self._opening(rest, totals),
            [*forward, None],
            backward,
            repeated,
            sent_on,
            sent_back,
            [tuple(totals[stage]) for stage in self._stages],
            list(filter(None, closing)),
        )

    def _made(self, stage: int, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if self._made_in.get(value) == stage]

    def _passes(self) -> Mapping[tuple[int, bool], list[Op]]:
        """The operations of each stage's forward task, and of its backward task."""
        passes = defaultdict[tuple[int, bool], list[Op]](list)
        for group, stage in self._groups.items():
            is_total = not self._roles.totals.keys().isdisjoint(group.writes)
            passes[stage, is_total or self._layers.role(group) is Role.BACKWARD] += group.ops
        return passes

    def _sent_for_each_microbatch(self) -> tuple[list[tuple[Value, ...]], list[tuple[Value, ...]]]:
        """A value passes through the stages between its maker and its reader."""
        on, back = ([set[Value]() for _ in self._stages] for _ in range(2))
        for group, stage in self._groups.items():
            for value in filter(self._made_in.__contains__, group.reads):
                maker = self._made_in[value]
                for values in (*on[maker:stage], *back[stage:maker]):
                    values.add(value)
        return [tuple(sorted(values)) for values in on], [tuple(sorted(values)) for values in back]

    def _exchanges(
        self,
    ) -> tuple[
        dict[int, list[Send]],
        dict[tuple[int, int], list[Value]],
        dict[int, list[Op]],
        dict[int, list[Value]],
    ]:
        """What the stages' updates send each other at each level, what each has to work out for
        that, and the effects and the results of its last task."""
        homes = {total: self._made_in[total] for total in self._roles.totals}
        levels, trips = dict.fromkeys(homes, 0), set()
        for op, role in self._roles.of.items():
            if role is Role.UPDATE:
                stage, known = self._updates[op], [v for v in op.inputs if v in homes]
                trips |= {(value, stage) for value in known if homes[value] != stage}
                level = max(levels[value] + (homes[value] != stage) for value in known)
                levels |= dict.fromkeys(op.outputs, level)
                homes |= dict.fromkeys(op.outputs, stage)
        last, made_by = self._stages[-1], self._roles.makers
        results = _grouped((self._updates[made_by[value]], value) for value in self._old)
        for value in self._graph.results[len(self._old) :]:
            if homes.get(value, last) == last:
                results[last].append(value)
            else:
                trips.add((value, last))
        sends = _grouped(((levels[v], homes[v], target), v) for v, target in sorted(trips))
        worked_out = sorted({value for value, _ in trips}.difference(self._roles.totals))
        return (
            _grouped((key[0], Send(*key[1:], tuple(sends[key]))) for key in sorted(sends)),
            _grouped(((levels[value], homes[value]), value) for value in worked_out),
            _grouped((stage, op) for op, stage in self._updates.items() if op.has_effects),
            results,
        )

    def _opening(
        self, rest: Sequence[Task], totals: Mapping[int, Sequence[Value]]
    ) -> list[Task | Send]:
        """Hands out the leaves, counts and scalars that other stages read, and zeroes the totals.

        The last stage counts, since it has the loss, and waits longest for its first microbatch.
        """
        counting = [task for own in self._roles.countings for task in self._counting(own)]
        state_scalars = _grouped((stage, op) for op, stage in self._state_scalars.items())
        tasks = [
            self._task("digest", stage, ops, [op.outputs[0] for op in ops])
            for stage, ops in sorted(state_scalars.items())
        ]
        made = list(filter(None, tasks))

        def handed_out(homes: Mapping[Value, int]) -> list[Send]:
            reads = {
                (value, task.stage) for task in (*counting, *made, *rest) for value in task.reads
            }
            away = ((v, stage) for v, stage in sorted(reads) if homes.get(v, stage) != stage)
            sends = _grouped(((homes[value], stage), value) for value, stage in away)
            return [Send(*ends, tuple(sends[ends])) for ends in sorted(sends)]

        zeroed = [stage for stage in self._stages if self._adds_up and totals[stage]]
        return [
            *handed_out(dict(enumerate(self._owners))),
            *counting,
            *handed_out({v: task.stage for task in counting for v in task.writes}),
            *made,
            *handed_out({op.outputs[0]: stage for op, stage in self._state_scalars.items()}),
            *(Task("zeros", stage, (), (), tuple(totals[stage]), 0) for stage in zeroed),
        ]

    def _counting(self, counting: Counting) -> list[Task]:
        last, counts = self._stages[-1], tuple(counting.counts)
        added_to = counts if self._adds_up else ()
        reads = tuple(dict.fromkeys((*added_to, *self._read_by(counting.ops))))
        task = Task(COUNT, last, tuple(counting.ops), reads, counts, len(added_to))
        return [Task("zeros", last, (), (), counts, 0), task] if self._adds_up else [task]

    def _read_by(self, ops: Sequence[Op]) -> list[Value]:
        known = {value for op in ops for value in op.outputs}.union(self._graph.constants)
        return [value for op in ops for value in op.inputs if value not in known]

    def _task(
        self, name: str, stage: int, ops: Iterable[Op], writes: Iterable[Value]
    ) -> Task | None:
        """Adds what the stage can compute itself: its update, and all that needs no batch."""

        def is_local_work(op: Op) -> bool:
            if (role := self._roles.of.get(op)) is None:
                return op not in self._state_scalars
            return role is Role.UPDATE and self._updates[op] == stage

        writes = list(dict.fromkeys(writes))
        ops = needed_ops(self._ordered(self._with_makers(ops, writes, is_local_work)), writes)
        if not ops:
            return None
        aliases = {value: self._old[value] for value in writes if value in self._old}
        if self._adds_up:
            aliases |= {value: value for value in writes if value in self._roles.totals}
        reads = (*aliases.values(), *self._read_by(ops))
        writes = dict.fromkeys((*aliases, *writes))
        return Task(
            name, stage, tuple(ops), tuple(dict.fromkeys(reads)), tuple(writes), len(aliases)
        )

    def _with_makers(
        self, ops: Iterable[Op], writes: Sequence[Value], is_local_work: Callable[[Op], bool]
    ) -> set[Op]:
        found = set(ops)
        wanted = [*writes, *(value for op in found for value in op.inputs)]
        while wanted:
            op = self._roles.makers.get(wanted.pop())
            if op and op not in found and is_local_work(op):
                found.add(op)
                wanted += op.inputs
        return found

    def _ordered(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(set(ops), key=self._roles.positions.__getitem__)


def _grouped(pairs: Iterable[tuple[_Key, _Item]]) -> defaultdict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups
