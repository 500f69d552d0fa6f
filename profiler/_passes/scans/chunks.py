"""Nested checkpointing: a scan that saves only the carries between its chunks, or some of those."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._ir import (
    Scan,
    Value,
    counted_while,
)
from .base import AGAIN, Env, Rewrite, initial_carry, pick
from .checkpoints import Checkpoints
from .revolve import advance_rule, first_checkpoints, forward_steps


class InChunks(Rewrite):
    """Both scans become loops over chunks. The second runs each of the first's chunks again."""

    def forward(self, env: Env) -> list[Any]:
        first, stacks = self.first, {}

        def run_chunk(length: int, state: Any, number: Any) -> Any:
            return self._advance(env, state, number, length), state[0]

        state = self._first_state(env)
        for numbers, length in self._series(first):
            run = partial(run_chunk, length)
            state, stacks[length] = lax.scan(run, state, _indices(numbers), reverse=first.reverse)
        return [*state[0], *state[1], *(x for length in sorted(stacks) for x in stacks[length])]

    def backward(self, env: Env) -> list[Any]:
        second, state, count = self.second, self._last_state(env), len(self.first.carry)
        series = self._series(second)
        lengths, saved = sorted(length for _, length in series), pick(env, self.checkpoints)

        def run_chunk(length: int, state: Any, xs: Any) -> Any:
            return self._reverse(env, state, xs[0], xs[1], length), None

        for numbers, length in series:
            xs = _indices(numbers), saved[lengths.index(length) * count :][:count]
            state, _ = lax.scan(partial(run_chunk, length), state, xs, reverse=second.reverse)
        return [*state[0], *state[1]]

    def _series(self, scan: Scan) -> list[tuple[range, int]]:
        """The numbers and the length of the full chunks, and of a shorter last one. That gets a
        loop too, so that it is planned as a body."""
        full, rest = divmod(scan.length, self.choice.chunk)
        series = [
            (range(full), self.choice.chunk),
            *([(range(full, full + 1), rest)] if rest else []),
        ]
        return series[::-1] if scan.reverse else series

    def _first_state(self, env: Env) -> Any:
        first = self.first
        carry = self._typed(initial_carry(env, first))
        return carry, _zero_stacks(first, self.pair.kept.values(), first.length)

    def _last_state(self, env: Env) -> Any:
        second = self.second
        return initial_carry(env, second), _zero_stacks(second, second.ys.values(), second.length)

    def _typed(self, carry: Sequence[Any]) -> list[Any]:
        avals = (self.first.body.avals[value] for value in self.first.inner_carry)
        return list(map(_jax.typed_as, avals, carry))

    def _advance(self, env: Env, state: Any, number: Any, length: int) -> Any:
        """One chunk of the first scan, with its effects and its outputs."""
        (carry, ys), start = state, number * np.uint32(self.choice.chunk)
        carry, rows = self._run_first(env, carry, start, length, self.pair.kept.values(), True)
        return self._typed(carry), _written(ys, rows, start)

    def _reverse(self, env: Env, state: Any, number: Any, checkpoint: Any, length: int) -> Any:
        """One chunk of the second scan, from the carry that the first had before it."""
        (carry, ys), start = state, number * np.uint32(self.choice.chunk)
        residuals = list(self.pair.residuals.values())
        _, stacks = self._run_first(env, self._typed(checkpoint), start, length, residuals, False)
        xs = _rows(env, self.other_xs, start, length), dict(zip(residuals, stacks, strict=True))
        carry, rows = self.second.loop(lambda c, x: self.step_back(env, c, *x), carry, xs, length)
        return carry, _written(ys, rows, start)

    def _run_first(
        self, env: Env, carry: Any, start: Any, length: int, ys: Iterable[Value], effects: bool
    ) -> Any:
        first, ys = self.first, list(ys)

        def iteration(carry: Any, xs: Env) -> Any:
            known = dict(zip(first.inner_carry, carry, strict=True)) | dict(xs)
            wanted, scope = (*first.inner_finals, *ys), "" if effects else AGAIN
            made = first.iterate(env, known, wanted, effects=effects, scope=scope)
            return pick(made, first.inner_finals), pick(made, ys)

        return first.loop(iteration, carry, _rows(env, first.xs, start, length), length)


class Binomial(InChunks):
    """Revolve: the chunks' carries share a few slots, which are filled again on the way back. A
    chunk's place is its index in the order of the first scan."""

    def __init__(self, choice: Checkpoints) -> None:
        super().__init__(choice)
        self._count = self.first.length // choice.chunk
        self._places = np.array(first_checkpoints(self._count, choice.slots), np.int32)

    def forward(self, env: Env) -> list[Any]:
        def run_chunk(state: Any, _: None) -> Any:
            place, stack, scan_state = state
            slot = (self._places <= place).sum(dtype=np.int32) - 1
            is_saved = (self._places == place).any()
            rows = list(map(partial(lax.select, is_saved), scan_state[0], self._saved(stack, slot)))
            scan_state = self._advance(env, scan_state, self._number(place), self.choice.chunk)
            return (place + 1, _with_rows(stack, rows, slot), scan_state), None

        stack = _zero_stacks(self.first, self.first.inner_carry, self.choice.slots)
        state = np.int32(0), stack, self._first_state(env)
        _, stack, (finals, ys) = lax.scan(run_chunk, state, None, self._count)[0]
        return [*finals, *ys, *stack]

    def backward(self, env: Env) -> list[Any]:
        count, chunk, slots = self._count, self.choice.chunk, self.choice.slots
        advance = advance_rule(count, slots, jnp)
        mean_advance = (forward_steps(count, slots) - count + 1) / count

        def run_again(state: Any) -> Any:
            place, carry = state
            start = self._number(place) * np.uint32(chunk)
            return place + 1, self._typed(self._run_first(env, carry, start, chunk, (), False)[0])

        def to_next_checkpoint(goal: Any, state: Any) -> Any:
            top, places, stack, carry = state
            stop = places[top] + advance(goal + 1 - places[top], slots - top)
            stack, state = _with_rows(stack, carry, top), (places[top], carry)
            _, carry = counted_while(mean_advance, lambda state: state[0] < stop, run_again, state)
            return top + 1, places.at[top + 1].set(stop), stack, carry

        def reverse_chunk(state: Any, _: None) -> Any:
            goal, top, places, stack, scan_state = state
            top -= places[top] > goal
            top, places, stack, carry = counted_while(
                1,
                lambda state: state[1][state[0]] < goal,
                partial(to_next_checkpoint, goal),
                (top, places, stack, self._saved(stack, top)),
            )
            scan_state = self._reverse(env, scan_state, self._number(goal), carry, chunk)
            return (goal - 1, top, places, stack, scan_state), None

        places = np.pad(self._places, (0, slots + 1 - len(self._places)))
        goal, top = np.int32(count - 1), np.int32(len(self._places) - 1)
        state = goal, top, places, pick(env, self.checkpoints), self._last_state(env)
        finals, ys = lax.scan(reverse_chunk, state, None, count)[0][-1]
        return [*finals, *ys]

    def _number(self, place: Any) -> Any:
        return (self._count - 1 - place if self.first.reverse else place).astype(np.uint32)

    def _saved(self, stack: Sequence[Any], slot: Any) -> list[Any]:
        return self._typed(
            [lax.dynamic_index_in_dim(slots, slot, keepdims=False) for slots in stack]
        )


def _indices(numbers: range) -> Any:
    return lax.iota(np.uint32, len(numbers)) + np.uint32(numbers.start)


def _with_rows(stacks: Sequence[Any], rows: Sequence[Any], slot: Any) -> list[Any]:
    return _written(stacks, [lax.expand_dims(row, (0,)) for row in rows], slot)


def _rows(env: Env, xs: Mapping[Value, Value], start: Any, length: int) -> dict[Value, Any]:
    return {inner: lax.dynamic_slice_in_dim(env[x], start, length) for inner, x in xs.items()}


def _written(stacks: Sequence[Any], rows: Sequence[Any], start: Any) -> list[Any]:
    return [
        _jax.typed_as(jax.typeof(stack), lax.dynamic_update_slice_in_dim(stack, new, start, 0))
        for stack, new in zip(stacks, rows, strict=True)
    ]


def _zero_stacks(scan: Scan, values: Iterable[Value], length: int) -> list[Any]:
    return [lax.broadcast(_jax.zeros(scan.body.avals[value]), (length,)) for value in values]
