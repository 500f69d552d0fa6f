"""Compiles a stage's tasks with `fit`'s planner, each for the memory that the rest leaves it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from .. import _jax
from .._fit import BudgetError, Constraint, Fitted, Plan, Request, executable_of
from .._ir import Op, evaluate
from .._sizes import format_size
from ..pool._xla import arena_of, is_installed
from . import totals
from .prices import MemoryOptions
from .program import Program
from .roles import Roles
from .tasks import Task

_LEAST_STREAMED_BYTES = 64 << 10
# The arrays beside a task leave holes, and fill their pages only in part.
_SLACK_PAGES, _SLACK_SHARE = 4, 1 / 64


@dataclass(frozen=True)
class Footprint:
    """What one compiled stage takes on its device."""

    peak_bytes: int
    offloaded_bytes: int
    """For each microbatch."""
    recomputed_ops: int
    repeated_ops: int
    """How many of the recomputed operations repeat the forward task's."""


class FittedStage:
    def __init__(
        self,
        program: Program,
        stage: int,
        device: jax.Device,
        options: MemoryOptions,
        streams: bool,
    ) -> None:
        self._roles, self._device, self._options = program.roles, device, options
        graph = program.roles.graph
        self.streamed = frozenset(
            leaf
            for leaf, owner in enumerate(program.tasks.owners)
            if streams and owner == stage
            if graph.sizes[leaf] > _LEAST_STREAMED_BYTES and graph.can_offload(leaf)
        )
        self.occupancy = occupancy = program.occupancy(stage, self.streamed)
        self._steps: dict[Task, Fitted[Any]] = {}
        plans, needs = {}, [occupancy.between_tasks + self._slack(occupancy.between_tasks)]
        for task, beside in occupancy.beside.items():
            taken = beside + (self._slack(beside) if beside else 0)
            try:
                plans[task] = self._plan(task, max(1, options.budget - taken))
            except BudgetError as refusal:
                if taken + refusal.minimum_bytes <= options.budget:
                    raise
                needs.append(taken + refusal.minimum_bytes)
        if max(needs) > options.budget:
            raise TooSmallError(stage, max(needs))
        peaks = (occupancy.beside[task] + plan.peak_bytes for task, plan in plans.items())
        passes = [plan for task, plan in plans.items() if task.name in ("forward", "backward")]
        repeated = program.tasks.repeated_ops[stage]
        self.footprint = Footprint(
            max([occupancy.between_tasks, *peaks]),
            sum(plan.offloaded_bytes for plan in passes),
            sum(plan.recomputed_ops for plan in passes) + repeated,
            repeated,
        )

    def run(self, task: Task, inputs: list[Any]) -> Sequence[Any]:
        with self._with_types_of(task):
            return self._steps[task](*inputs)

    def _slack(self, beside: int) -> int:
        page = arena_of(self._device).stats().page if is_installed() else 0
        return min(
            _SLACK_PAGES * page + int(_SLACK_SHARE * beside), 2 * self.occupancy.arrays * page
        )

    def _plan(self, task: Task, budget: int) -> Plan:
        shapes = list(map(self._roles.held_as, task.reads))
        function, place = _function(self._roles, task), _jax.sharding_on(self._device)
        streamed = frozenset(at for at, value in enumerate(task.reads) if value in self.streamed)
        terms = (Constraint(budget, self._options.policy),)
        request = Request(function.__name__, terms, always_streamed=streamed)
        self._steps[task] = step = Fitted(
            function,
            request,
            donate_argnums=tuple(range(task.donations)),
            in_shardings=place,
            out_shardings=place,
        )
        with self._with_types_of(task):
            return executable_of(step, *shapes).plan

    def _with_types_of(self, task: Task) -> AbstractContextManager[Any]:
        return _jax.x64_if_needed(
            self._roles.graph.avals[v].dtype for v in task.reads + task.writes
        )


class TooSmallError(Exception):
    def __init__(self, stage: int, needed: int) -> None:
        super().__init__(f"Stage {stage + 1} needs {format_size(needed)}.")
        self.stage, self.needed = stage, needed


def _function(roles: Roles, task: Task) -> Callable[..., tuple[Any, ...]]:
    reductions = roles.reductions

    def function(*inputs: Any) -> tuple[Any, ...]:
        if not task.ops:
            return tuple(totals.initial(reductions[v], roles.held_as(v)) for v in task.writes)
        given = dict(zip(task.reads, inputs, strict=True))
        env = {**roles.graph.constants, **given}
        for op in task.ops:
            evaluate([_with_its_callers(op)], env)
            for total in (value for value in op.outputs if value in reductions and value in given):
                env[total] = totals.with_share(reductions[total], given[total], env[total])
        return tuple(env[value] for value in task.writes)

    function.__name__ = f"stage_{task.stage + 1}_{task.name}"
    return function


def _with_its_callers(op: Op) -> Op:
    if not op.equation or not op.callers:
        return op
    return Op(_jax.inlined(op.equation, op.callers), op.operands, op.outputs)
