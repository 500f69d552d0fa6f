"""`split`: the fastest way to spread a training step over a cluster, and a way to run it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from .. import _jax
from .._fit import policy_on
from .._passes import Policy, check_policy
from .._sizes import Size, parse_size
from ..pool._xla import install_where_supported
from . import summary
from .choice import Choice, Driver
from .description import Cluster, Description, read_cluster
from .pipeline import Pipeline, devices_of
from .prices import MemoryOptions
from .search import FixedCounts
from .trace import TrainingStep
from .training import Training

_MOST_CPU_DEVICES = 64


class Split:
    """Replicas of pipelined stages. It prints as a table."""

    def __init__(self, driver: Driver, choice: Choice) -> None:
        self._driver, self._choice = driver, choice

    @property
    def stages(self) -> int:
        return self._choice.ranked[0].stages

    @property
    def replicas(self) -> int:
        return self._choice.ranked[0].shape.replicas

    @property
    def microbatches(self) -> int:
        """The number that each replica runs in a step."""
        return self._choice.ranked[0].shape.microbatches

    @property
    def step_seconds(self) -> float:
        """The predicted time of a step."""
        return self._choice.ranked[0].seconds

    @property
    def speedup(self) -> float:
        """The predicted speed-up over one such device with unlimited memory."""
        return self._seconds_alone / self.step_seconds

    @property
    def rows(self) -> NDArray[np.int64]:
        """The examples of a batch that this process's replicas read."""
        rows = np.arange(self._driver.step.batch_size).reshape(self.replicas, -1)
        return rows[self._pipeline().local_replicas].reshape(-1)

    def start(self, state: Any) -> Training:
        """Copies each part of the state to the devices of its stage. Every process gives it all."""
        return Training(self._pipeline(), state)

    def to_dict(self) -> dict[str, Any]:
        """All that it prints, as JSON values."""
        driver, (best, *others) = self._driver, self._choice.ranked
        pipeline, one_stage_needs = self._choice.pipeline, None
        if not driver.fixed.stages and all(own.stages > 1 for own in self._choice.ranked):
            search = driver.search_for(driver.fixed._replace(stages=1))
            whole = search.best(driver.options)[:1]
            others += [own for own in whole if own.seconds > best.seconds]
            one_stage_needs = None if whole else search.leanest(driver.options)[0]
        plans = summary.stage_plans(best, driver.layers, pipeline.footprints if pipeline else None)
        return summary.figures(best, self._seconds_alone) | {
            "batch_size": driver.step.batch_size,
            "microbatch_size": driver.step.batch_size // best.shape.parts,
            "changes_batch_statistics": driver.step.has_batch_statistics and best.shape.parts > 1,
            "devices": driver.cluster.devices,
            "devices_used": self.stages * self.replicas,
            "replicas_in_node": best.shape.replicas_in_node,
            "budget_bytes": driver.options.budget,
            "peak_bytes": max(plan["peak_bytes"] for plan in plans),
            "compiled": bool(pipeline),
            "seconds_by_cause": summary.seconds_by_cause(best),
            "stage_plans": plans,
            "runners_up": [
                summary.figures(own, self._seconds_alone) | {"reason": summary.reason(own, best)}
                for own in others
            ],
            "one_stage_needs_bytes": one_stage_needs,
        }

    def __str__(self) -> str:
        return summary.text(self.to_dict())

    @cached_property
    def _seconds_alone(self) -> float:
        return self._driver.search.alone().seconds

    def _pipeline(self) -> Pipeline:
        """Compiling may show that another split has to be taken."""
        if not devices_of(cluster := self._driver.cluster):
            raise ValueError(
                f"The cluster has {cluster.devices:,} devices, and JAX sees {jax.device_count():,}."
                "\nJoin its other processes with jax.distributed, or describe the devices here."
            )
        if not self._choice.pipeline:
            self._choice = self._driver.choose(compiles=True)
        assert self._choice.pipeline
        return self._choice.pipeline


def split(
    step: Callable[..., Any],
    cluster: Description,
    state: Any,
    /,
    *batch: Any,
    budget: Size | None = None,
    policy: Policy = "auto",
    offload_state: bool = False,
    stages: int | None = None,
    replicas: int | None = None,
    microbatches: int | None = None,
    compile: bool | None = None,
) -> Split:
    """Finds the stages, replicas, microbatches and memory plans that give the shortest step.

    Args:
        step: Written for one device: `step(state, *batch)` returns the new state and anything
            else, such as its loss. A step that microbatches can't reproduce is a `ValueError`.
        cluster: A TOML file that describes the hardware, or a mapping of its keys. It need not be
            present.
        state: Arrays or `jax.ShapeDtypeStruct`s, as is the batch, which is the whole cluster's.
        budget: For each device, in place of the cluster's `device_memory`.
        policy: As in `fit`.
        offload_state: Lets a stage keep its state in host memory.
        stages: Fixes their number, as `replicas` and `microbatches` do theirs.
        compile: Whether to compile the stages here, for their real memory. By default it does if a
            device here is like the cluster's, and has the pool.

    Raises `BudgetError` if nothing fits, with the memory that would.
    """
    described, fixed = read_cluster(cluster), FixedCounts(stages, replicas, microbatches)
    for name, count in fixed._asdict().items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} is {count!r}. Give a whole number from 1 up, or None.")
    memory = described.device_memory if budget is None else parse_size(budget, "budget")
    options = MemoryOptions(memory, _usable_policy(policy, offload_state, described), offload_state)
    _jax.ask_for_cpu_devices(described.devices, _MOST_CPU_DEVICES)
    install_where_supported()
    if compile:
        options = replace(
            options, policy=policy_on(_jax.default_device(), options.policy, offload_state)
        )
    driver = Driver(TrainingStep(step, state, batch), described, options, fixed)
    return Split(driver, driver.choose(compile))


def _usable_policy(policy: Policy, offload_state: bool, cluster: Cluster) -> Policy:
    check_policy(policy)
    if cluster.host_gb_per_s:
        return policy
    if offload_state or policy == "offload":
        raise ValueError(
            "The cluster has no host_gb_per_s, so nothing can be offloaded.\n"
            "Add the speed of the link between a device and its host."
        )
    return "recompute" if policy == "auto" else policy
