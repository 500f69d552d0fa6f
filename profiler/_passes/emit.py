"""Turns a candidate back into a jaxpr, with optimisation barriers that make XLA keep to it.

Left alone, XLA would merge a recomputation with the original, and run things in its own order. So
all that a segment reads passes through a barrier, together with what the segment before it made.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from .. import _jax
from .._ir import (
    FATE_SCOPE,
    Candidate,
    Copy,
    Graph,
    Group,
    HostPlace,
    Move,
    Op,
    Slot,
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
from .retune import ops_to_compile
from .segments import rows_of, segments_of, small_kernels

_TOKEN = -1
"""The key of the copies' token in `env`. Lower keys hold the scalars from `_stored_fills`."""


def emit_jaxpr(candidate: Candidate, jaxpr: _jax.Jaxpr) -> _jax.Jaxpr:
    """`jaxpr` is the one that the candidate's graph came from. The new one doesn't read streamed
    arguments, and has an empty array for each result that stays on the host."""
    return _emit(candidate, jaxpr, count(), is_body=False)


def _emit(
    candidate: Candidate, jaxpr: _jax.Jaxpr, slots: Iterator[int], *, is_body: bool
) -> _jax.Jaxpr:
    if candidate.is_unchanged:
        return jaxpr
    loops = {}
    for op, bodies in candidate.bodies.items():
        if not all(body.is_unchanged for body in bodies):
            with _jax.equation_context(op.equation, region_in(op.callers)):
                pairs = zip(bodies, jaxprs_of(op), strict=True)
                loops[op] = with_jaxprs(op, [_emit(*pair, slots, is_body=True) for pair in pairs])
    types = [var.aval for var in _jax.unpack_jaxpr(jaxpr)[0].outvars]
    with _jax.x64_if_needed(_jax.dtypes_of(candidate.graph.avals)):
        return _jax.retraced(jaxpr, _Emitter(candidate, types, loops, slots, is_body).run)


class _Emitter:
    def __init__(
        self,
        candidate: Candidate,
        result_types: Sequence[Any],
        loops: dict[Op, Op],
        slots: Iterator[int],
        is_body: bool,
    ) -> None:
        self._candidate, self._graph, self._loops = candidate, candidate.graph, loops
        self._result_types, graph = result_types, candidate.graph
        self._env: dict[Value, Any] = dict(graph.constants)
        self._in_flight: dict[Value, Any] = {}
        """These bypass the barriers, so that a copy's end gets the very buffer that its start
        had."""
        copies = {p: a for p, a in enumerate(candidate.schedule) if isinstance(a, Copy)}
        self._last_copies = {copy.value: position for position, copy in copies.items()}
        self._slots = dict(zip(self._last_copies, slots, strict=False))
        rows = [] if is_body else rows_of(candidate)
        self._rows = {row.start: number for number, row in enumerate(rows, 1)}
        self._row_major = set() if is_body or graph.mesh else {*graph.arguments, *graph.results}
        # XLA updates a slice in place only if it sees the array itself.
        self._row_major -= {where.array for where in graph.slices.values()}
        self._unbarred = {*graph.constants, *(() if is_body else small_kernels(candidate))}

    def run(self, *arguments: Any) -> list[Any]:
        graph, schedule, env = self._graph, self._candidate.schedule, self._env
        env.update((v, x) for v, x in enumerate(arguments) if v not in graph.streamed)
        for value in sorted(graph.given.intersection(graph.returned).difference(env)):
            env[value] = _jax.zeros(graph.avals[value])
        if self._slots:
            env[_TOKEN] = first_token()
        last_reads = {(t.first, t.value): t.last for t in tensors_of(graph, schedule)}
        just_made: list[Value] = []
        for segment in segments_of(self._candidate):
            if isinstance(schedule[segment.start], Group):
                self._run_groups(segment, just_made)
                made = ((at, value) for at in segment for value in schedule[at].writes)
                just_made = [value for at, value in made if last_reads[at, value] >= segment.stop]
            else:
                just_made = self._run_copies(segment, just_made)
        return list(map(self._result, graph.returned, self._result_types))

    def _result(self, value: Value, aval: Any) -> Any:
        if value in self._graph.state_on_host:
            # Without the token, JAX would take the last copies for dead code.
            return lax.slice(self._env[_TOKEN], (0,), (0,))
        return _jax.typed_as(aval, self._env[value]) if _is_array(aval) else self._env[value]

    def _run_groups(self, segment: range, just_made: Sequence[Value]) -> None:
        """Emits a barrier, and then the segment's operations. `just_made` is what the segment
        before it left."""
        graph, env, ops = self._graph, self._env, {}
        writes, reads = list[Value](), dict[Value, None]()
        for position in segment:
            group = self._candidate.schedule[position]
            assert isinstance(group, Group)
            writes += group.writes
            reads |= dict.fromkeys(group.reads)
            fates = {self._candidate.fates[position, value] for value in group.writes} - {"kept"}
            scope = FATE_SCOPE + max(fates) if fates else ""
            for op, compiled in zip(group.ops, ops_to_compile(group), strict=True):
                op_scope = scope if op is group.ops[-1] else ""
                ops[op] = _with_full_source(self._loops.get(op, compiled), op_scope)
        for value in writes:
            reads.pop(value, None)
        fills = {}
        for number, op in enumerate(_stored_fills(graph, list(ops), writes), 1):
            fills[_TOKEN - number] = op.operands[0].val  # type: ignore[union-attr]
            ops[op] = replace(ops[op], operands=(_TOKEN - number,))
        env |= fills
        self._barrier([*just_made, *reads, *fills])

        local = {value: env[value] for value in (*reads, *fills)}
        if graph.mesh:
            evaluate_on_mesh(graph, list(ops.values()), local)
        else:
            evaluate(ops.values(), local)
        env.update((value, local[value]) for value in writes)

    def _barrier(self, values: Sequence[Value]) -> None:
        graph, env, held = self._graph, self._env, {}
        for value in values:
            if value <= _TOKEN or (value not in self._unbarred and _is_array(graph.avals[value])):
                # Unless it is flat, XLA may keep a second copy in a convolution's layout.
                is_flat = value in self._row_major and jnp.ndim(env[value]) > 1
                held[value] = lax.reshape(env[value], (env[value].size,)) if is_flat else env[value]
        for value, x in zip(held, _jax.barrier(list(held.values())) if held else (), strict=True):
            env[value] = x if x.ndim == jnp.ndim(env[value]) else lax.reshape(x, env[value].shape)

    def _run_copies(self, segment: range, just_made: Sequence[Value]) -> list[Value]:
        """Emits a segment of copies. Returns the values that the next segment has to wait for."""
        graph, schedule = self._graph, self._candidate.schedule
        copies = {at: copy for at in segment if isinstance(copy := schedule[at], Copy)}
        local = [copy for copy in copies.values() if copy.value in graph.local_slices]
        arrays = [graph.slices[copy.value].array for copy in local]
        self._barrier([_TOKEN, *just_made, *arrays])
        for position, copy in copies.items():
            if copy.value in graph.local_slices:
                self._copy_on_device(copy)
            else:
                self._transfer(position, copy)
        return [_TOKEN, *arrays, *(value for copy in local for value in copy.writes)]

    def _copy_on_device(self, copy: Copy) -> None:
        env, (array, axis, start) = self._env, self._graph.slices[copy.value]
        aval = self._graph.avals[copy.value]
        if copy.move is Move.PREFETCH:
            rows = lax.slice_in_dim(env[array], start, start + aval.shape[axis], axis=axis)
            env[copy.value] = _jax.typed_as(aval, rows)
        elif copy.move is Move.OFFLOAD:
            env[array] = lax.dynamic_update_slice_in_dim(env[array], env[copy.value], start, axis)

    def _transfer(self, position: int, copy: Copy) -> None:
        graph, env, in_flight = self._graph, self._env, self._in_flight
        value, move, aval = copy.value, copy.move, graph.sharded_aval(copy.value)
        slot = Slot(self._slots[value], _place_on_host(graph, value), self._rows.get(position, 0))

        def on_one_device(token: Any, x: Any) -> tuple[Any, Any]:
            if move is Move.OFFLOAD:
                return offload(token, slot, x)
            if move is Move.RELEASE:
                return release(token, slot, x), None
            if move is Move.PREFETCH:
                return prefetch(token, slot, aval)
            return wait_for(token, slot, x, frees=position == self._last_copies[value])

        perform: Callable[..., Any] = on_one_device
        if graph.mesh:
            specs = PartitionSpec(), aval.sharding.spec
            options = {"mesh": aval.sharding.mesh, "in_specs": specs, "out_specs": specs}
            perform = jax.shard_map(perform, **options, check_vma=False)
        operand = env[value] if move is Move.OFFLOAD else in_flight.pop(value, None)
        with _jax.source_context(graph.makers[value].origins if value in graph.makers else ()):
            env[_TOKEN], x = perform(env[_TOKEN], operand)
        if move in (Move.OFFLOAD, Move.PREFETCH):
            in_flight[value] = x
        if move in (Move.OFFLOAD, Move.AWAIT):
            env[value] = x


def _stored_fills(graph: Graph, ops: Sequence[Op], writes: Sequence[Value]) -> list[Op]:
    """The operations that fill a large stored array with a literal. Unless the literal passes a
    barrier, XLA merges all such arrays into one, and makes its copies at the first one's time."""
    updated = (op.operands[0] for op in ops if op.name.startswith(("scatter", "dynamic_update")))
    stored = {*writes, *(value for value in updated if isinstance(value, Value))}
    fills = (op for op in ops if op.name == "broadcast_in_dim" and not op.inputs)
    return [
        op
        for op in fills
        if op.outputs[0] in stored
        and not graph.is_small(op.outputs[0])
        and not region_in(op.callers)
    ]


def _place_on_host(graph: Graph, value: Value) -> HostPlace:
    if value not in graph.slices:
        if graph.is_temporary(value):
            return HostPlace()
        return HostPlace(graph.aliases.get(value, value))
    array, axis, start = graph.slices[value]
    shape = graph.shape_on_device(array)
    runs = math.prod(shape[:axis])
    stride = graph.sizes[array] // runs
    return HostPlace(array, start * stride // shape[axis], runs, stride)


def _is_array(aval: Any) -> bool:
    is_shaped = isinstance(aval, jax.core.ShapedArray)
    return is_shaped and aval.dtype != jax.dtypes.float0 and not is_on_host(aval)


def _with_full_source(op: Op, scope: str) -> Op:
    """Adds the callers' line and scopes, so that a profile still names the user's code."""
    return replace(op, equation=_jax.inlined(op.equation, op.callers, scope)) if op.equation else op
