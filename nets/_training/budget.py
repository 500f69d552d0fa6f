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
    """Installs the pool if it can. Otherwise steps keep to their budgets on XLA's own allocator."""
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
        """Fits and plans a step while the pool is empty, and makes its budget the pool's limit.

        Returns the step, and these options with the budget in bytes. Later steps that take those
        options share the budget, even if it was given as a percentage.
        """
        step = self.fit(function, **options)
        budget = step.plan(*arguments).budget_bytes
        if not self.budget:
            return step, self
        use_pool(budget)
        return step, replace(self, budget=budget)

    def place(self, arrays: Tree) -> Tree:
        """Moves NumPy arrays to the device, unless the state is to stay in host memory."""
        if self.offload_state:
            return arrays
        on_cpu = jax.default_backend() == "cpu"
        return jax.tree.map(_in_cpu_pool, arrays) if on_cpu else jax.device_put(arrays)


def _in_cpu_pool(leaf: Any) -> jax.Array:
    """Copies an array into the pool exactly once.

    On the CPU, `device_put` may alias NumPy's memory, which is outside the pool, and `jnp.array`
    may hold two copies at once.
    """
    array = np.asarray(leaf)
    placed = jax.device_put(array).block_until_ready()
    return jnp.copy(placed) if placed.unsafe_buffer_pointer() == array.ctypes.data else placed


def plan_figures(plan: Any) -> dict[str, int]:
    """A plan's totals, for the summary of a run whose recording doesn't include the step."""
    names = "budget_bytes", "jit_bytes", "offloaded_bytes", "recomputed_ops"
    return {name: getattr(plan, name) for name in names} | {"planned_peak_bytes": plan.peak_bytes}
