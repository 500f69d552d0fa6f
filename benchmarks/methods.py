"""The ways to run a workload's step: `fit`, and its peers in JAX."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import ad_checkpoint
from workloads import WORKLOADS, Mark, Work

from shoehorn.profiler import fit, install, profile

Measurement = dict[str, Any]
Phases = Iterator[Measurement]
"""A method yields once when it has compiled, and again when it has been timed."""

WARM_UP_STEPS = 3


class Task(NamedTuple):
    workload: str
    batch_size: int
    steps: int

    def build(self, mark: Mark = lambda block: block) -> Work:
        return WORKLOADS[self.workload].build(self.batch_size, mark)


def _products(decision: Any) -> Mark:
    """Convolutions and matrix products of weights get this, and all else is recomputed."""

    def policy(primitive: Any, *operands: Any, **parameters: Any) -> Any:
        is_product = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        if primitive.name == "conv_general_dilated" or is_product(
            primitive, *operands, **parameters
        ):
            return decision
        return ad_checkpoint.Recompute

    return lambda block: jax.checkpoint(block, policy=policy)


MARKS: dict[str, Mark] = {
    "nothing": lambda block: block,
    "each block": jax.checkpoint,
    "products saved": _products(ad_checkpoint.Saveable),
    "products offloaded": _products(ad_checkpoint.Offloadable("device", "pinned_host")),
}


def jitted(task: Task, mark: str, xla_limit: int | None = None) -> Phases:
    """On XLA's own allocator. Its memory is what XLA reports that it needs."""
    work = task.build(MARKS[mark])
    shapes, options = jax.eval_shape(work.arguments), {}
    if xla_limit:
        # XLA rematerialises down to this percentage of the memory beside the arguments.
        given = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        device = jax.devices()[0].memory_stats()["bytes_limit"]
        options["xla_gpu_memory_limit_slop_factor"] = max(
            1, round(100 * (xla_limit - given) / (device - given))
        )
    start = time.perf_counter()
    step = jax.jit(work.step, donate_argnums=0).lower(*shapes).compile(options or None)
    compiling = time.perf_counter() - start
    yield {"peak_bytes": need_of(step)}
    # Not before it has the device to itself, since XLA's allocator gives nothing back.
    first = compiling + run_steps(step, work.arguments, 1)[0][0]
    yield _timed(step, work.arguments, task.steps) | {"first_seconds": first}


def need_of(step: jax.stages.Compiled) -> int:
    memory: Any = step.memory_analysis()
    need = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return need + memory.output_size_in_bytes - memory.alias_size_in_bytes


def fitted(task: Task, budget: int, policy: Any, offload_state: bool) -> Phases:
    """In a pool whose limit is the budget. Its memory is the most that was live in a step."""
    pool, work = install(), task.build()
    arguments = work.arguments
    if offload_state:
        state, *batch = jax.tree.map(np.array, work.arguments())
        arguments = lambda: (state, *batch)  # noqa: E731
    install(limit=budget)
    step = fit(work.step, budget, policy=policy, offload_state=offload_state, donate_argnums=0)
    first = run_steps(step, arguments, 1)[0][0]
    pool.trim()
    yield {"budget_bytes": budget, "policy": policy, "first_seconds": first}
    yield _measured_in_pool(step, work, arguments, task.steps)


def _measured_in_pool(
    step: Any, work: Work, arguments: Callable[[], Any], steps: int
) -> Measurement:
    plan = step.plan(*jax.eval_shape(work.arguments))
    with profile() as recording:
        run_steps(step, arguments, 2)
    return _timed(step, arguments, steps) | {
        "peak_bytes": recording.peak_bytes,
        "planned_bytes": plan.peak_bytes,
        "planned_seconds": plan.seconds,
        "offloaded_bytes": plan.offloaded_bytes,
    }


def _timed(step: Callable[..., Any], arguments: Callable[[], Any], steps: int) -> Measurement:
    seconds, losses = run_steps(step, arguments, WARM_UP_STEPS + steps)
    return {
        "device": jax.devices()[0].device_kind,
        "step_seconds": float(np.median(seconds[WARM_UP_STEPS:])),
        "second_loss": losses[1],
    }


def run_steps(
    step: Callable[..., Any], arguments: Callable[[], Any], count: int
) -> tuple[list[float], list[float]]:
    """Each step is waited for, so the host's work before its first launch counts too."""
    state, *batch = jax.block_until_ready(arguments())
    seconds, losses = [], []
    for _ in range(count):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, *batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    return seconds, losses
