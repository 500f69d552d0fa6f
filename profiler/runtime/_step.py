"""A step for one set of argument shapes: run whole if it fits, and otherwise in stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax

from .. import _jax
from .._sizes import Share
from ..plan._actions import Stage, make_stage
from ..plan._graph import flatten
from ..plan._planner import Layout, Policy, lay_out
from ..plan._primitives import can_run_on_zeros
from ..plan._summary import Plan, summarise, summarise_whole
from ..pool._arena import padded
from ..pool._library import UNLIMITED
from ..pool._pool import arena_of
from ..report._recording import StepFacts, watching_step
from ._arguments import in_pool
from ._compiler import Compiler
from ._executor import Executor
from ._meter import DeviceMeter
from ._room import Room, left_in_pool

_NOTHING = jax.core.ShapedArray((0,), bool)


@dataclass
class _Choice:
    layout: Layout | None
    """None for the whole step as one executable."""
    extent: int
    """What it takes beside the arguments, holes included."""
    facts: StepFacts
    run: Callable[..., Sequence[Any]] | None
    plan: Plan | None = None


class Step:
    def __init__(
        self,
        traced: jax.stages.Traced,
        device: jax.Device,
        budget: int | Share | None,
        policy: Policy,
    ) -> None:
        self._device, self._budget, self._policy = device, budget, policy
        self._jaxpr = _jax.traced_jaxpr(traced)
        self._donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
        self._results_tree = traced.out_tree
        self._graph = flatten(self._jaxpr, self._donated)
        self._arena = arena_of(device)
        self._compiler = Compiler(device)
        self._meter = DeviceMeter(self._compiler)
        self._choice: _Choice | None = None

    def __call__(self, leaves: Sequence[Any]) -> Any:
        choice = self._choose(leaves)
        if not choice.run:
            assert choice.layout
            choice.run = Executor(choice.layout, self._compiler)
        arguments = [in_pool(leaf, self._device) for leaf in leaves]
        if self._device.platform == "cpu":
            self._wait_for_pending_work(arguments)
        with watching_step(self._arena, choice.facts):
            return self._results_tree.unflatten(choice.run(*arguments))

    def plan(self, leaves: Sequence[Any]) -> Plan:
        choice = self._choose(leaves)
        if not choice.plan:
            with self._within(choice.facts.budget_bytes, leaves):
                choice.plan = self._timed(choice)
        return choice.plan

    def _wait_for_pending_work(self, arguments: Sequence[jax.Array]) -> None:
        """XLA moves a call that would have to wait to another thread, which frees the call's
        working memory only some time after its results are ready."""
        after_earlier_calls = self._compiler.blank(_NOTHING).call()
        # The call itself says what to do about a deleted argument.
        alive = [array for array in arguments if not array.is_deleted()]
        jax.block_until_ready([*after_earlier_calls, *alive])

    def _choose(self, leaves: Sequence[Any]) -> _Choice:
        """Plans anew if the budget has changed, or if other arrays have taken the room."""
        choice = self._choice
        if (
            not choice
            or choice.facts.budget_bytes != self._budget_bytes(choice.facts.jit_bytes)
            or choice.extent + self._absent_bytes(leaves) > left_in_pool(self._arena)
        ):
            choice = self._choice = self._choose_anew(leaves)
        return choice

    def _choose_anew(self, leaves: Sequence[Any]) -> _Choice:
        graph = self._graph
        with self._within(self._budget if isinstance(self._budget, int) else None, leaves):
            whole = self._compiler.whole(self._jaxpr, self._donated)
        need = whole.argument_bytes + whole.working_bytes
        facts = StepFacts(self._budget_bytes(need), need, 0, 0)

        absent = self._absent_bytes(leaves)
        room = Room.measure(
            self._arena, facts.budget_bytes, graph.given_bytes, absent, len(graph.given)
        )
        whole_extent = whole.working_bytes + padded(1) * len(graph.results)
        whole_peak = graph.argument_bytes + whole.working_bytes
        if whole_peak <= facts.budget_bytes and whole_extent <= room.in_pool:
            return _Choice(None, whole_extent, facts, whole.call)
        if not graph.ops or not graph.holds_only_arrays:
            raise room.refusal(whole_extent, None, self._policy)

        # The executor puts the arrays that the step closes over in the pool too.
        constants = (
            array for array in graph.constants.values() if not isinstance(array, jax.Array)
        )
        room = replace(
            room, in_pool=room.in_pool - sum(padded(array.nbytes) for array in constants)
        )
        with self._within(facts.budget_bytes, leaves):
            layout = lay_out(graph, room.aim, self._policy, self._meter)
        if layout.placement.extent > room.most:
            raise room.refusal(whole_extent, layout, self._policy)
        facts = replace(
            facts, offloaded_bytes=layout.offloaded_bytes, recomputed_ops=layout.recomputed_ops
        )
        return _Choice(layout, layout.placement.extent, facts, None)

    def _timed(self, choice: _Choice) -> Plan:
        budget, need = choice.facts.budget_bytes, choice.facts.jit_bytes
        if layout := choice.layout:
            stages = [action for action in layout.schedule if isinstance(action, Stage)]
            measured = self._meter.seconds(layout.graph, stages, tuned=layout.tuned)
            costs = replace(layout.costs, seconds={**layout.costs.seconds, **measured})
            return summarise(budget, need, layout, costs)

        graph, whole = self._graph, self._compiler.whole(self._jaxpr, self._donated)
        seconds = None
        if graph.holds_only_arrays and all(
            can_run_on_zeros(op.equation) for op in graph.ops if op.equation
        ):
            seconds = self._meter.time(whole, [graph.avals[value] for value in graph.arguments])
        if seconds is None:
            seconds = self._meter.hardware.estimate(
                graph, make_stage(graph, graph.ops, graph.results)
            )
        return summarise_whole(budget, need, graph.argument_bytes + whole.working_bytes, seconds)

    def _budget_bytes(self, need: int) -> int:
        if isinstance(self._budget, Share):
            return self._budget.of(need)
        return self._budget or self._arena.stats().limit

    def _absent_bytes(self, leaves: Sequence[Any]) -> int:
        """Of the arguments that aren't in the pool yet."""
        return sum(
            padded(self._graph.sizes[value])
            for value, leaf in zip(self._graph.arguments, leaves, strict=True)
            if not isinstance(leaf, jax.Array)
        )

    @contextmanager
    def _within(self, budget: int | None, leaves: Sequence[Any]) -> Iterator[None]:
        """Compiling and timing are part of a call, so the budget holds for them too."""
        present = self._graph.given_bytes - self._absent_bytes(leaves)
        others = max(0, self._arena.stats().live - present)
        self._compiler.most_live_bytes = others + budget if budget else UNLIMITED
        try:
            yield
        finally:
            self._arena.trim()
