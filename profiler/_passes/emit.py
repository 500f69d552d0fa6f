"""Turns a candidate back into a jaxpr, with optimisation barriers that make XLA keep to it.

Left alone, XLA would merge a recomputation with the original, and run things in its own order. So
the schedule is cut into segments. All that a segment reads passes through a barrier, together with
what the segment before it made. Inside a segment XLA fuses and orders freely, so segments are as
long as the memory allows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .. import _jax
from .._ir import (
    CHEAP,
    Candidate,
    Copy,
    Move,
    Op,
    Stage,
    Value,
    evaluate,
    evaluate_on_mesh,
    first_token,
    is_on_host,
    jaxprs_of,
    offload,
    prefetch,
    region_in,
    release,
    tensors_of,
    wait_for,
    with_jaxprs,
)
from .respell import ops_to_compile

_TOKEN = -1
"""Where the copies' token lies among the values."""
_MOST_EXCESS = 1.1
"""Of the free bytes, that the worst order may take before a barrier comes inside a kernel."""


def emit(candidate: Candidate, jaxpr: _jax.Jaxpr) -> _jax.Jaxpr:
    """`jaxpr` is the one that the candidate's graph came from."""
    return _emit(candidate, jaxpr, count())


def _emit(candidate: Candidate, jaxpr: _jax.Jaxpr, slots: Iterator[int]) -> _jax.Jaxpr:
    if candidate.is_unchanged:
        return jaxpr
    loops = {}
    for op, bodies in candidate.bodies.items():
        if not all(body.is_unchanged for body in bodies):
            with _jax.as_if(op.equation, region_in(op.callers)):
                pairs = zip(bodies, jaxprs_of(op), strict=True)
                loops[op] = with_jaxprs(op, [_emit(body, own, slots) for body, own in pairs])
    with _jax.allowing_types(_jax.types_of(candidate.graph.avals)):
        return _jax.retraced(jaxpr, _Emitter(candidate, loops, slots).run)


def segments_of(candidate: Candidate) -> list[range]:
    """Each is the positions of some groups, or of some copies."""
    graph, schedule, profile = candidate.graph, candidate.schedule, candidate.profile.tolist()
    starts: list[int] = []
    touched: set[Value] = set()
    worst = 0  # the most bytes that any order of the segment could hold
    for position, action in enumerate(schedule):
        is_new = not starts or type(action) is not type(schedule[position - 1])
        if isinstance(action, Stage):
            made = sum(graph.new_bytes[v] for v in action.writes if not graph.is_small(v))
            worst = max(worst + made, profile[position])
            may_fuse = action.ops[-1].name in CHEAP or not made
            is_new |= worst > candidate.free_bytes * (_MOST_EXCESS if may_fuse else 1) and made > 0
            # A value has one name in a segment, and XLA would merge two runs of one group.
            is_new |= not touched.isdisjoint(action.writes)
        if is_new:
            starts.append(position)
            touched, worst = set(), profile[position]
        touched.update(action.reads, action.writes)
    return list(map(range, starts, [*starts[1:], len(schedule)]))


class _Emitter:
    def __init__(self, candidate: Candidate, loops: dict[Op, Op], slots: Iterator[int]) -> None:
        self._candidate, self._graph, self._loops = candidate, candidate.graph, loops
        self._env: dict[Value, Any] = dict(self._graph.constants)
        self._in_flight: dict[Value, Any] = {}
        """Past any barrier, so that a copy's end gets the very buffer that its start had."""
        self._last_waits = {
            action.value: position
            for position, action in enumerate(candidate.schedule)
            if isinstance(action, Copy) and action.move is Move.AWAIT
        }
        self._slots = dict(zip(self._last_waits, slots, strict=False))

    def run(self, *arguments: Any) -> list[Any]:
        graph, schedule, env = self._graph, self._candidate.schedule, self._env
        env.update(zip(graph.arguments, arguments, strict=True))
        if self._slots:
            env[_TOKEN] = first_token()
        last_reads = {(t.first, t.value): t.last for t in tensors_of(graph, schedule)}
        just_made: list[Value] = []
        for segment in segments_of(self._candidate):
            actions = schedule[segment.start : segment.stop]
            if groups := [action for action in actions if isinstance(action, Stage)]:
                self._run_groups(groups, just_made)
                just_made = [
                    value
                    for position, group in zip(segment, groups, strict=True)
                    for value in group.writes
                    if last_reads[position, value] >= segment.stop
                ]
            else:
                self._barrier([_TOKEN, *just_made])
                for position in segment:
                    self._copy(position)
                just_made = [_TOKEN]
        results = [(graph.avals[value], env[value]) for value in graph.returned]
        return [_jax.typed_as(aval, x) if self._is_array(aval) else x for aval, x in results]

    def _run_groups(self, groups: Sequence[Stage], just_made: Sequence[Value]) -> None:
        graph, env = self._graph, self._env
        writes = [value for group in groups for value in group.writes]
        reads = dict.fromkeys(value for group in groups for value in group.reads)
        for value in writes:
            reads.pop(value, None)
        self._barrier([*just_made, *reads])

        ops = {}
        for group in groups:
            for op, spelled in zip(group.ops, ops_to_compile(group), strict=True):
                ops[op] = _with_full_source(self._loops.get(op, spelled))
        own = {value: env[value] for value in reads}
        if graph.mesh:
            evaluate_on_mesh(graph, list(ops.values()), own)
        else:
            evaluate(ops.values(), own)
        env.update((value, own[value]) for value in writes)

    def _barrier(self, values: Sequence[Value]) -> None:
        graph, env = self._graph, self._env
        held = [
            value
            for value in dict.fromkeys(values)
            if value == _TOKEN
            or (value not in graph.constants and self._is_array(graph.avals[value]))
        ]
        if held:
            env.update(zip(held, _jax.barrier([env[value] for value in held]), strict=True))

    def _copy(self, position: int) -> None:
        copy, env, in_flight = self._candidate.schedule[position], self._env, self._in_flight
        assert isinstance(copy, Copy)
        value, move, form = copy.value, copy.move, self._graph.form(copy.value)
        slot, frees = self._slots[value], position == self._last_waits[value]

        def on_one_device(token: Any, x: Any) -> tuple[Any, Any]:
            if move is Move.OFFLOAD:
                return offload(token, slot, x)
            if move is Move.RELEASE:
                return release(token, slot, x), None
            if move is Move.PREFETCH:
                return prefetch(token, slot, form)
            return wait_for(token, slot, x, frees=frees)

        perform: Callable[..., Any] = on_one_device
        if self._graph.mesh:
            specs = PartitionSpec(), form.sharding.spec
            options = {"mesh": form.sharding.mesh, "in_specs": specs, "out_specs": specs}
            perform = jax.shard_map(perform, **options, check_vma=False)
        operand = env[value] if move is Move.OFFLOAD else in_flight.pop(value, None)
        env[_TOKEN], x = perform(env[_TOKEN], operand)
        if move in (Move.OFFLOAD, Move.PREFETCH):
            in_flight[value] = x
        if move in (Move.OFFLOAD, Move.AWAIT):
            env[value] = x

    @staticmethod
    def _is_array(aval: Any) -> bool:
        is_shaped = isinstance(aval, jax.core.ShapedArray)
        return is_shaped and aval.dtype != jax.dtypes.float0 and not is_on_host(aval)


def _with_full_source(op: Op) -> Op:
    """So that a profile of the program still names the user's lines and scopes."""
    return replace(op, equation=_jax.inlined(op.equation, op.callers)) if op.equation else op
