"""Puts a model's steps under a budget."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoehorn.profiler import UnsupportedError, fit, install

from .._layers import Tree


def use_pool(limit: int | None = None) -> None:
    """Where there can be none, each step is still held to its budget, on XLA's allocator."""
    with suppress(UnsupportedError):
        install(limit)


@dataclass(frozen=True)
class MemoryOptions:
    """The options that go to `fit`."""

    budget: str | int | None = None
    policy: Any = "auto"
    offload_state: bool = False

    def fit(self, function: Any, **options: Any) -> Any:
        return fit(
            function, self.budget, policy=self.policy, offload_state=self.offload_state, **options
        )

    def planned(
        self, function: Any, *arguments: Any, **options: Any
    ) -> tuple[Any, "MemoryOptions"]:
        """Plans a step while the pool is empty, and makes its budget the pool's limit.

        The options come back with that budget in bytes, for the steps that share it.
        """
        step = self.fit(function, **options)
        budget = step.plan(*arguments).budget_bytes
        if not self.budget:
            return step, self
        use_pool(budget)
        return step, replace(self, budget=budget)

    def place(self, arrays: Tree) -> Tree:
        """From NumPy, for a step to take."""
        if self.offload_state:
            return arrays
        on_cpu = jax.default_backend() == "cpu"
        return jax.tree.map(_in_cpu_pool, arrays) if on_cpu else jax.device_put(arrays)


def _in_cpu_pool(leaf: Any) -> jax.Array:
    """`device_put` may leave it where it is, outside the pool. `jnp.array` may hold it twice."""
    placed = jax.device_put(array := np.asarray(leaf)).block_until_ready()
    return jnp.copy(placed) if placed.unsafe_buffer_pointer() == array.ctypes.data else placed


def plan_figures(plan: Any) -> dict[str, int]:
    """For a summary whose recording doesn't have the step."""
    names = "budget_bytes", "jit_bytes", "offloaded_bytes", "recomputed_ops"
    return {name: getattr(plan, name) for name in names} | {"planned_peak_bytes": plan.peak_bytes}
