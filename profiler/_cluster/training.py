"""Runs a pipeline's program, and holds the state between its steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from .._fit import Peers
from .._ir import Value
from . import collectives
from .collectives import Avals, in_pool, is_key, is_local
from .microbatches import SUM
from .pipeline import Pipeline
from .program import AddUp, Key, Run
from .roles import Roles
from .tasks import Send

_PING = (jax.ShapeDtypeStruct((1,), np.float32),)
# A state comes to the first process through its device, in chunks that hardly count.
_CHUNKS_IN_PEAK = 256
_LEAST_CHUNK_BYTES = 4 << 10


class Training:
    """A state that lies spread over the cluster. Every process makes the same calls."""

    def __init__(self, pipeline: Pipeline, state: Any) -> None:
        self._pipeline, self._program, self._step = pipeline, pipeline.program, pipeline.step
        self._devices, self._roles = pipeline.devices, pipeline.program.roles
        self._envs: dict[tuple[int, int], dict[Key, Any]] = {own: {} for own in pipeline.own}
        # Each is planned while the pool is still empty.
        self._stages = {own: pipeline.fitted(*own) for own in pipeline.own}
        self._is_whole = True
        self._avals = cache(partial(_avals_of, self._roles))
        leaves = self._step.state_tree.flatten_up_to(state)
        _check_shapes("state", leaves, self._step.state)
        for leaf, owner in enumerate(self._program.tasks.owners):
            for replica in range(len(self._devices)):
                if (replica, owner) in self._envs:
                    placed = self._placed(leaves[leaf], leaf, replica, owner)
                    self._envs[replica, owner][leaf, 0] = placed
        if jax.process_count() > 1:
            self._connect()

    def __call__(self, *batch: Any) -> Any:
        """One step, on the whole batch or on this process's `rows` of it.

        Returns what the step gives beside its state, for the whole batch, in every process.
        """
        microbatches = self._microbatches(batch)
        self._check_whole()
        self._is_whole = False
        for instruction, dying in zip(self._program.instructions, self._program.dying, strict=True):
            if isinstance(instruction, AddUp):
                self._add_up(instruction)
            for replica, parts in microbatches.items():
                if isinstance(instruction, Run):
                    self._run(instruction, replica, parts[instruction.microbatch])
                elif isinstance(instruction, Send):
                    self._send(instruction, replica)
                for stage, key in dying:
                    self._envs.get((replica, stage), {}).pop(key, None)
        return self._finish()

    def state(self) -> Any:
        """The whole state on the host of the first process. The others get None."""
        self._check_whole()
        leaves, by_owner = dict[Value, Any](), defaultdict(list)
        for leaf, owner in enumerate(self._program.tasks.owners):
            by_owner[owner].append(leaf)
        for owner, own in by_owner.items():
            leaves |= zip(own, self._fetch(owner, own), strict=False)
        if jax.process_index():
            return None
        avals = enumerate(self._step.state)
        return self._step.state_tree.unflatten(_typed(leaves[n], aval) for n, aval in avals)

    def _placed(self, array: Any, leaf: Value, replica: int, stage: int) -> Any:
        """Copies a leaf to its stage, since the first step would use up the user's own."""
        device, aval = self._devices[replica][stage], self._step.state[leaf]
        if is_key(aval):
            return jax.device_put(array, device, may_alias=False)
        if leaf in self._stages[replica, stage].streamed:
            return np.array(array, aval.dtype)
        return in_pool(np.asarray(array, aval.dtype), device)

    def _connect(self) -> None:
        """A first message times out if the other side is late, so each link carries one now."""
        Peers(range(jax.process_count())).gather(None)
        instructions = self._program.instructions
        ends = dict.fromkeys(own[:2] for own in instructions if isinstance(own, Send))
        for row in self._devices:
            for source, target in ((row[a], row[b]) for a, b in ends):
                if is_local(source) != is_local(target):
                    collectives.send(self._ping(source), _PING, source, target)
        for column in zip(*self._devices, strict=True):
            if len(column) > 1 and (own := {d: self._ping(d) for d in column if is_local(d)}):
                collectives.add_up(own, _PING, (SUM,), column)
        multihost_utils.broadcast_one_to_all(np.zeros(1, np.float32))

    @staticmethod
    def _ping(device: jax.Device) -> list[jax.Array]:
        return [jax.device_put(np.zeros(1, np.float32), device)] if is_local(device) else []

    def _microbatches(self, batch: Sequence[Any]) -> dict[int, list[dict[Value, Any]]]:
        """For each replica that has a stage here, the batch's leaves and each one's number."""
        step, shape, replicas = self._step, self._pipeline.shape, self._pipeline.local_replicas
        leaves = step.batch_tree.flatten_up_to(tuple(batch))
        size, each = step.batch_size // shape.parts, step.batch_size // shape.replicas
        is_whole = np.shape(leaves[0])[:1] == (step.batch_size,)
        rows = step.batch_size if is_whole else each * len(replicas)
        _check_shapes("batch", leaves, [x.update(shape=(rows, *x.shape[1:])) for x in step.batch])
        pairs = [
            (np.asarray(_plain(x) if is_key(f) else x), f)
            for x, f in zip(leaves, step.batch, strict=True)
        ]

        def microbatch(place: int, replica: int, turn: int) -> dict[Value, Any]:
            start = (replica if is_whole else place) * each + turn * size
            parts = [_typed(leaf[start : start + size], aval) for leaf, aval in pairs]
            number = np.array(replica * shape.microbatches + turn, np.uint32)
            return dict(zip(self._roles.batch, [*parts, number], strict=True))

        return {
            replica: [microbatch(place, replica, turn) for turn in range(shape.microbatches)]
            for place, replica in enumerate(replicas)
        }

    def _run(self, run: Run, replica: int, batch: dict[Value, Any]) -> None:
        task, key = run.task, self._program.key
        if (env := self._envs.get((replica, task.stage))) is None:
            return
        inputs = [batch[v] if v in batch else env[key(v, run.microbatch)] for v in task.reads]
        outputs = self._stages[replica, task.stage].run(task, inputs)
        env.update(zip((key(v, run.microbatch) for v in task.writes), outputs, strict=True))

    def _send(self, send: Send, replica: int) -> None:
        source, target = (self._devices[replica][stage] for stage in send[:2])
        keys = [self._program.key(value, send.microbatch) for value in send.values]
        if (env := self._envs.get((replica, send.source))) is None and not is_local(target):
            return
        arrays = [] if env is None else [in_pool(env[key], source) for key in keys]
        arrived = collectives.send(arrays, self._avals(send.values), source, target)
        self._envs.get((replica, send.target), {}).update(zip(keys, arrived, strict=False))

    def _add_up(self, instruction: AddUp) -> None:
        stage, values = instruction
        column, keys = [row[stage] for row in self._devices], [(value, 0) for value in values]
        envs = {d: self._envs[replica, stage] for replica, d in enumerate(column) if is_local(d)}
        if envs:
            own = {device: [env[key] for key in keys] for device, env in envs.items()}
            reductions = tuple(self._roles.reductions[value] for value in values)
            for device, sums in collectives.add_up(
                own, self._avals(values), reductions, column
            ).items():
                envs[device].update(zip(keys, sums, strict=True))

    def _finish(self) -> Any:
        """Makes the new state the next step's, and returns the step's other results."""
        results, last = self._roles.graph.results, self._program.stages[-1]
        rest, of_first = results[self._roles.states :], self._envs.get((0, last))
        shown = [of_first[v, 0] for v in rest] if of_first else list(map(_zeros, self._avals(rest)))
        for env in self._envs.values():
            pairs = zip(self._roles.state, results, strict=False)
            state = {(old, 0): env[new, 0] for old, new in pairs if (new, 0) in env}
            env.clear()
            env.update(state)
        if jax.process_count() > 1 and shown:
            sent = multihost_utils.broadcast_one_to_all(jax.device_get(shown), bool(of_first))
            shown = [
                np.asarray(a, aval.dtype) for a, aval in zip(sent, self._avals(rest), strict=True)
            ]
        self._is_whole = True
        return self._step.rest_tree.unflatten(shown)

    def _fetch(self, stage: int, leaves: Sequence[Value]) -> list[NDArray[Any]]:
        """Brings leaves from the first replica to the first process. Keys come as their data."""
        source = self._devices[0][stage]
        target = next(device for device in jax.devices() if not device.process_index)
        env = self._envs.get((0, stage))
        arrays = [] if env is None else [np.array(_plain(env[leaf, 0])) for leaf in leaves]
        if not source.process_index or not (is_local(source) or is_local(target)):
            return arrays
        avals = [
            jax.eval_shape(_plain, aval) if is_key(aval) else aval
            for aval in self._avals(tuple(leaves))
        ]
        ends = np.cumsum([math.prod(aval.shape) * aval.dtype.itemsize for aval in avals])
        peak = min(footprint.peak_bytes for footprint in self._pipeline.footprints)
        size = max(_LEAST_CHUNK_BYTES, peak // _CHUNKS_IN_PEAK)
        chunks = np.zeros((-(-ends[-1] // size), size), np.uint8)
        pieces = np.split(chunks.reshape(-1)[: ends[-1]], ends[:-1])
        for piece, array in zip(pieces, arrays, strict=False):
            piece[:] = array.reshape(-1).view(np.uint8)
        aval = (jax.ShapeDtypeStruct((size,), np.uint8),)
        for chunk in chunks:
            leaving = [in_pool(chunk, source)] if is_local(source) else []
            for arrived in collectives.send(leaving, aval, source, target):
                chunk[:] = arrived
        pairs = zip(pieces, avals, strict=True)
        return [piece.view(aval.dtype).reshape(aval.shape).copy() for piece, aval in pairs]

    def _check_whole(self) -> None:
        if not self._is_whole:
            raise RuntimeError(
                "An earlier step was cut off, and has overwritten part of the state.\n"
                "Start again from a saved one."
            )


def _avals_of(roles: Roles, values: tuple[Value, ...]) -> Avals:
    return tuple(map(roles.held_as, values))


def _plain(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def _typed(array: Any, aval: jax.ShapeDtypeStruct) -> Any:
    if is_key(aval):
        return jax.random.wrap_key_data(array, dtype=aval.dtype)
    return array.astype(aval.dtype, casting="same_kind", copy=False)


def _zeros(aval: jax.ShapeDtypeStruct) -> NDArray[Any]:
    return np.zeros(aval.shape, aval.dtype)


def _check_shapes(what: str, leaves: Sequence[Any], avals: Sequence[Any]) -> None:
    for leaf, aval in zip(leaves, avals, strict=True):
        if np.shape(leaf) != aval.shape:
            raise ValueError(
                f"The {what} has an array of the shape {np.shape(leaf)}, where the split was made "
                f"for {aval.shape}.\nPass arrays of those shapes, or make a split for these."
            )
