"""Writes a pair of scans anew, for the checkpoints that were chosen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from ... import _jax
from ..._ir import (
    FATE_SCOPE,
    Builder,
    Graph,
    Op,
    Saving,
    Scan,
    Slot,
    Value,
    first_token,
    offload,
    prefetch,
    read,
    release,
    wait_for,
)
from .checkpoints import Checkpoints

_Env = Mapping[Value, Any]
_AGAIN = f"{FATE_SCOPE}recomputed"


def remat_scans(graph: Graph, choices: Sequence[Checkpoints]) -> Graph:
    if not choices:
        return graph
    rewrites: dict[Op, Callable[[Builder], None]] = {}
    for choice in choices:
        rewrite = _InChunks(choice) if choice.chunk else _SavingLess(choice)
        rewrites[choice.pair.forward.op] = rewrite.add_forward
        rewrites[choice.pair.backward.op] = rewrite.add_backward
    builder = Builder(graph)
    for op in graph.ops:
        if op in rewrites:
            rewrites[op](builder)
        else:
            builder.ops.append(op)
    savings = (saving for choice in choices for saving in _savings(choice))
    return builder.finish(replace(graph, savings=(*graph.savings, *savings)))


def _savings(choice: Checkpoints) -> list[Saving]:
    pair, op = choice.pair, choice.pair.forward.op
    stacked = pair.stack_bytes(choice.saved)
    if choice.chunk:
        stacked = pair.stack_bytes(pair.forward.inner_carry) // choice.chunk
    recomputed = sum(1 for op in pair.recomputation(choice.saved) if op.equation)
    return [
        Saving("recompute", max(0, pair.residual_bytes - stacked), op, recomputed),
        Saving("offload", pair.stack_bytes(choice.offloaded), op),
    ]


class _Rewrite:
    def __init__(self, choice: Checkpoints) -> None:
        self.choice, self.pair = choice, choice.pair
        self.first, self.second = choice.pair.forward, choice.pair.backward
        self.other_xs = {v: x for v, x in self.second.xs.items() if x not in self.pair.residuals}
        self.checkpoints: list[Value] = []
        """What the new forward scan hands to the new backward one."""

    def add_forward(self, builder: Builder) -> None:
        op, outputs = self.first.op, (*self.first.finals, *self.pair.kept)
        self.checkpoints = builder.define(self.forward, op.inputs, outputs, op.origins)

    def add_backward(self, builder: Builder) -> None:
        op = self.second.op
        own = (value for value in op.inputs if value not in self.pair.residuals)
        inputs = (*own, *self.first.op.inputs, *self.checkpoints)
        builder.define(self.backward, inputs, op.outputs, op.origins)

    def forward(self, env: _Env) -> list[Any]:
        raise NotImplementedError

    def backward(self, env: _Env) -> list[Any]:
        raise NotImplementedError

    def step_back(self, env: _Env, carry: Any, xs: _Env, residuals: _Env) -> tuple[Any, Any]:
        """One iteration of the second scan. `residuals` are by their values in the first's body."""
        second, known = self.second, dict(zip(self.second.inner_carry, carry, strict=True))
        for inner, x in second.xs.items():
            known[inner] = xs[inner] if inner in xs else residuals[self.pair.residuals[x]]
        made = second.iterate(env, known, second.body.results)
        return _pick(made, second.inner_finals), _pick(made, second.ys.values())


class _SavingLess(_Rewrite):
    """The first scan stacks or offloads the saved values, and the second starts from those."""

    def __init__(self, choice: Checkpoints) -> None:
        super().__init__(choice)
        self.stacked = sorted(choice.saved - choice.offloaded)
        # `emit` numbers its own slots from zero up.
        first_slot = -1 - (self.first.op.outputs[0] << 32)
        self.slots = {value: Slot(first_slot - value) for value in sorted(choice.offloaded)}

    def forward(self, env: _Env) -> list[Any]:
        first, stacked = self.first, (*self.pair.kept.values(), *self.stacked)

        def iteration(state: Any, xs: _Env) -> Any:
            token, carry = state
            known = dict(zip(first.inner_carry, carry, strict=True))
            token, in_flight = self._offload(token, known)
            token, known = _after(token, known | in_flight)
            made = first.iterate(env, known | xs, (*first.inner_finals, *stacked, *self.slots))
            token, later = self._offload(token, {v: made[v] for v in made.keys() - known.keys()})
            made |= later
            token, carry = _after(token, _pick(made, first.inner_finals))
            for value, array in (in_flight | later).items():
                token = release(token, self.slots[value], array)
            return (token, carry), _pick(made, stacked)

        state = first_token() if self.slots else None, _initial_carry(env, first)
        (token, finals), ys = first.loop(iteration, state, {v: env[x] for v, x in first.xs.items()})
        return [*finals, *ys, *([token] if self.slots else [])]

    def backward(self, env: _Env) -> list[Any]:
        first, checkpoints = self.first, _pick(env, self.checkpoints)
        is_read = self.pair.read_by_recomputation(self.choice.saved)
        saved = dict(zip(self.stacked, checkpoints, strict=False))
        saved |= {inner: env[x] for inner, x in first.xs.items() if inner in is_read}

        def iteration(state: Any, xs: Any) -> Any:
            (token, fetched, carry), (saved, other_xs) = state, xs
            # The copies for the next iteration run beside this one.
            token, coming = self._prefetch(token)
            token, (fetched, carry) = _after(token, (fetched, carry))
            wanted = self.pair.residuals.values()
            residuals = first.iterate(env, saved | fetched, wanted, effects=False, scope=_AGAIN)
            carry, ys = self.step_back(env, carry, other_xs, residuals)
            token, carry = _after(token, carry)
            return (*self._wait_for(token, coming), carry), ys

        token, fetched = self._wait_for(*self._prefetch(checkpoints[-1] if self.slots else None))
        state = token, fetched, _initial_carry(env, self.second)
        xs = saved, {inner: env[x] for inner, x in self.other_xs.items()}
        (_, _, finals), ys = self.second.loop(iteration, state, xs)
        return [*finals, *ys]

    def _offload(self, token: Any, arrays: _Env) -> tuple[Any, dict[Value, Any]]:
        in_flight = {}
        for value, slot in self.slots.items():
            if value in arrays:
                token, in_flight[value] = offload(token, slot, arrays[value])
        return token, in_flight

    def _prefetch(self, token: Any) -> tuple[Any, dict[Value, Any]]:
        """The last iteration finds the slots empty."""
        coming = {}
        for value, slot in self.slots.items():
            like = self.first.body.avals[value]
            token, coming[value] = prefetch(token, slot, like, is_optional=True)
        return token, coming

    def _wait_for(self, token: Any, coming: _Env) -> tuple[Any, dict[Value, Any]]:
        fetched = {}
        for value, array in coming.items():
            slot = self.slots[value]
            token, fetched[value] = wait_for(token, slot, array, frees=True, is_optional=True)
        return token, fetched


class _InChunks(_Rewrite):
    """Both scans become loops over chunks. The second runs each of the first's chunks again."""

    def forward(self, env: _Env) -> list[Any]:
        first, count = self.first, -(-self.first.length // self.choice.chunk)

        def run_chunk(state: Any, number: Any, start: Any, length: int) -> Any:
            carry, ys, checkpoints = state
            rows = [lax.expand_dims(array, (0,)) for array in carry]
            checkpoints = _written(checkpoints, rows, number)
            carry, rows = self._run_first(env, carry, start, length, self.pair.kept.values(), True)
            return carry, _written(ys, rows, start), checkpoints

        ys = _zero_stacks(first, self.pair.kept.values(), first.length)
        state = _initial_carry(env, first), ys, _zero_stacks(first, first.inner_carry, count)
        finals, ys, checkpoints = self._over_chunks(first, run_chunk, state)
        return [*finals, *ys, *checkpoints]

    def backward(self, env: _Env) -> list[Any]:
        second, residuals = self.second, list(self.pair.residuals.values())
        avals = [self.first.body.avals[value] for value in self.first.inner_carry]

        def run_chunk(state: Any, number: Any, start: Any, length: int) -> Any:
            carry, ys = state
            checkpoint = [
                _jax.typed_as(aval, lax.dynamic_index_in_dim(env[stack], number, keepdims=False))
                for stack, aval in zip(self.checkpoints, avals, strict=True)
            ]
            _, stacks = self._run_first(env, checkpoint, start, length, residuals, False)
            xs = _rows(env, self.other_xs, start, length), dict(zip(residuals, stacks, strict=True))
            carry, rows = second.loop(lambda c, x: self.step_back(env, c, *x), carry, xs, length)
            return carry, _written(ys, rows, start)

        ys = _zero_stacks(second, second.ys.values(), second.length)
        finals, ys = self._over_chunks(second, run_chunk, (_initial_carry(env, second), ys))
        return [*finals, *ys]

    def _run_first(
        self, env: _Env, carry: Any, start: Any, length: int, ys: Iterable[Value], effects: bool
    ) -> Any:
        first, ys = self.first, list(ys)

        def iteration(carry: Any, xs: _Env) -> Any:
            known = dict(zip(first.inner_carry, carry, strict=True)) | dict(xs)
            wanted, scope = (*first.inner_finals, *ys), "" if effects else _AGAIN
            made = first.iterate(env, known, wanted, effects=effects, scope=scope)
            return _pick(made, first.inner_finals), _pick(made, ys)

        return first.loop(iteration, carry, _rows(env, first.xs, start, length), length)

    def _over_chunks(self, scan: Scan, run_chunk: Callable[..., Any], state: Any) -> Any:
        chunk = self.choice.chunk
        full, rest = divmod(scan.length, chunk)
        # The shorter last chunk is a loop too, so that it is planned as a body.
        series = [(range(full), chunk), *([(range(full, full + 1), rest)] if rest else [])]
        for numbers, length in series[::-1] if scan.reverse else series:

            def iteration(state: Any, number: Any, length: int = length) -> Any:
                return run_chunk(state, number, number * np.uint32(chunk), length), None

            indices = lax.iota(np.uint32, len(numbers)) + np.uint32(numbers.start)
            state, _ = lax.scan(iteration, state, indices, reverse=scan.reverse)
        return state


def _pick(env: _Env, values: Iterable[Value]) -> list[Any]:
    return [env[value] for value in values]


def _initial_carry(env: _Env, scan: Scan) -> list[Any]:
    return [read(env, operand) for operand in scan.carry]


def _after(token: Any, arrays: Any) -> Any:
    """Orders the copies and the computation, if there are any copies."""
    if token is None:
        return token, arrays
    leaves, tree = jax.tree.flatten((token, arrays))
    return jax.tree.unflatten(tree, _jax.barrier(leaves))


def _rows(env: _Env, xs: Mapping[Value, Value], start: Any, length: int) -> dict[Value, Any]:
    return {inner: lax.dynamic_slice_in_dim(env[x], start, length) for inner, x in xs.items()}


def _written(stacks: Sequence[Any], rows: Sequence[Any], start: Any) -> list[Any]:
    return [
        _jax.typed_as(jax.typeof(stack), lax.dynamic_update_slice_in_dim(stack, own, start, 0))
        for stack, own in zip(stacks, rows, strict=True)
    ]


def _zero_stacks(scan: Scan, values: Iterable[Value], length: int) -> list[Any]:
    return [lax.broadcast(_jax.zeros(scan.body.avals[value]), (length,)) for value in values]
