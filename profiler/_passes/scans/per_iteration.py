"""A scan that saves less for each iteration, on the device or on the host."""

from typing import Any

import jax

from ... import _jax
from ..._ir import (
    Slot,
    Value,
    first_token,
    offload,
    prefetch,
    release,
    wait_for,
)
from .base import AGAIN, Env, Rewrite, initial_carry, pick
from .checkpoints import Checkpoints


class PerIteration(Rewrite):
    """The first scan stacks or offloads the saved values, and the second starts from those."""

    def __init__(self, choice: Checkpoints) -> None:
        super().__init__(choice)
        self.stacked = sorted(choice.saved - choice.offloaded)
        # These are negative, since `emit_jaxpr` numbers its own slots from zero up.
        first_slot = -1 - (self.first.op.outputs[0] << 32)
        self.slots = {value: Slot(first_slot - value) for value in sorted(choice.offloaded)}

    def forward(self, env: Env) -> list[Any]:
        first, stacked = self.first, (*self.pair.kept.values(), *self.stacked)

        def iteration(state: Any, xs: Env) -> Any:
            token, carry = state
            known = dict(zip(first.inner_carry, carry, strict=True))
            token, in_flight = self._offload(token, known)
            token, known = _after(token, known | in_flight)
            made = first.iterate(env, known | xs, (*first.inner_finals, *stacked, *self.slots))
            token, later = self._offload(token, {v: made[v] for v in made.keys() - known.keys()})
            made |= later
            token, carry = _after(token, pick(made, first.inner_finals))
            for value, array in (in_flight | later).items():
                token = release(token, self.slots[value], array)
            return (token, carry), pick(made, stacked)

        state = first_token() if self.slots else None, initial_carry(env, first)
        (token, finals), ys = first.loop(iteration, state, {v: env[x] for v, x in first.xs.items()})
        return [*finals, *ys, *([token] if self.slots else [])]

    def backward(self, env: Env) -> list[Any]:
        first, checkpoints = self.first, pick(env, self.checkpoints)
        is_read = self.pair.read_by_recomputation(self.choice.saved)
        saved = dict(zip(self.stacked, checkpoints, strict=False))
        saved |= {inner: env[x] for inner, x in first.xs.items() if inner in is_read}

        def iteration(state: Any, xs: Any) -> Any:
            (token, fetched, carry), (saved, other_xs) = state, xs
            # The copies for the next iteration run beside this one.
            token, coming = self._prefetch(token)
            token, (fetched, carry) = _after(token, (fetched, carry))
            wanted = self.pair.residuals.values()
            residuals = first.iterate(env, saved | fetched, wanted, effects=False, scope=AGAIN)
            carry, ys = self.step_back(env, carry, other_xs, residuals)
            token, carry = _after(token, carry)
            return (*self._wait_for(token, coming), carry), ys

        token, fetched = self._wait_for(*self._prefetch(checkpoints[-1] if self.slots else None))
        state = token, fetched, initial_carry(env, self.second)
        xs = saved, {inner: env[x] for inner, x in self.other_xs.items()}
        (_, _, finals), ys = self.second.loop(iteration, state, xs)
        return [*finals, *ys]

    def _offload(self, token: Any, arrays: Env) -> tuple[Any, dict[Value, Any]]:
        in_flight = {}
        for value, slot in self.slots.items():
            if value in arrays:
                token, in_flight[value] = offload(token, slot, arrays[value])
        return token, in_flight

    def _prefetch(self, token: Any) -> tuple[Any, dict[Value, Any]]:
        """Each prefetch is optional, since the last iteration finds the slots empty."""
        coming = {}
        for value, slot in self.slots.items():
            like = self.first.body.avals[value]
            token, coming[value] = prefetch(token, slot, like, is_optional=True)
        return token, coming

    def _wait_for(self, token: Any, coming: Env) -> tuple[Any, dict[Value, Any]]:
        fetched = {}
        for value, array in coming.items():
            slot = self.slots[value]
            token, fetched[value] = wait_for(token, slot, array, frees=True, is_optional=True)
        return token, fetched


def _after(token: Any, arrays: Any) -> Any:
    """Orders the copies and the computation, if there are any copies."""
    if token is None:
        return token, arrays
    leaves, tree = jax.tree.flatten((token, arrays))
    return jax.tree.unflatten(tree, _jax.barrier(leaves))
