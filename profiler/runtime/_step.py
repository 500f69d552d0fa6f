"""A step for one set of argument shapes, with what has been chosen and compiled for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._fit import BudgetError
from .._ir import Value, flatten, size_of
from ..plan._summary import Plan
from ..pool._library import enter, leave
from ..record._recorder import active_calls, planning
from ..record._steps import StepLabeller, StepPrograms
from ._arguments import Arguments
from ._chooser import Choice, Chooser, Wishes
from ._compiler import Compiler, Executable
from ._devices import Devices
from ._executor import Executor
from ._share import SHORT_CALL_FIRST, RisingShare

# Where a curve has its points between the least budget and jax.jit's need.
_CURVE_STEPS = (0.1, 0.25, 0.45, 0.7)


@dataclass
class _Way:
    """For one set of arguments that may be streamed."""

    chooser: Chooser
    choice: Choice | None = None
    run: Executor | Executable | None = None
    plan: Plan | None = None
    programs: StepPrograms | None = None


class Step:
    def __init__(
        self,
        traced: jax.stages.Traced,
        arguments: Arguments,
        place: jax.Device | jax.sharding.Mesh,
        wishes: Wishes,
    ) -> None:
        self._jaxpr, self._wishes = _jax.traced_jaxpr(traced), wishes
        if isinstance(place, jax.Device):
            place = _jax.mesh_within(self._jaxpr) or place
        self._devices = devices = Devices(place)
        self._compiler = Compiler(devices)
        donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
        self._donated = [number for number, gives in enumerate(donated) if gives]
        self._results_tree = traced.out_tree
        shardings = self._shardings_under_jit(arguments) if devices.mesh else ()
        self._graph = graph = flatten(self._jaxpr, donated, devices.mesh, shardings)
        self._name = traced.fun_name
        self._ways: dict[frozenset[Value], _Way] = {}

        may_stream = graph.arguments if wishes.offload_state and graph.can_be_cut else ()
        self._streamable = frozenset(
            value for value in may_stream if not graph.is_small(value) and graph.can_offload(value)
        )
        self._state = (
            self._streamable.intersection(graph.overwrites.values()) | wishes.always_streamed
        )

    def __call__(self, arguments: Arguments) -> Any:
        way = self._way(arguments)
        choice = self._choose(way, arguments)
        if not way.run:
            way.run = (
                Executor(choice.layout, list(choice.replays), self._compiler, self._donated)
                if choice.layout
                else way.chooser.whole
            )
        if not (calls := active_calls()):
            return self._run(way.run, arguments, ())
        way.programs = way.programs or self._programs(way.chooser, choice, way.run)
        with calls.fitted_step(way.programs, arguments.leaves) as sites:
            return self._run(way.run, arguments, sites)

    def plan(self, arguments: Arguments) -> Plan:
        way = self._way(arguments)
        # Once a step has run, shapes stand for arrays that may well be in the pool already.
        choice = self._choose(way, arguments, needs_room=not (way.run and arguments.has_shapes()))
        way.plan = way.plan or way.chooser.timed(choice, arguments)
        return way.plan

    def untimed_plan(self, arguments: Arguments) -> Plan:
        way = self._way(arguments)
        return way.chooser.untimed(self._choose(way, arguments))

    def curve(self, arguments: Arguments) -> list[Plan]:
        chooser = self._way(arguments).chooser
        try:
            least = chooser.choose(1, arguments).facts.budget_bytes
        except BudgetError as refusal:
            least = refusal.minimum_bytes
        choices = [chooser.choose(least, arguments)]
        if choices[0].layout:
            most = chooser.whole_peak_bytes
            between = (int(least + step * (most - least)) for step in _CURVE_STEPS)
            budgets = [budget for budget in between if budget > 1.05 * least]
            choices += [chooser.choose(budget, arguments) for budget in (*budgets, most)]
        return [chooser.timed(choice, arguments) for choice in choices]

    def _shardings_under_jit(self, arguments: Arguments) -> list[Any]:
        """Of the arguments and then the results, as XLA chooses them for the whole step."""
        given, budget, devices = arguments.shardings(), self._wishes.budget, self._devices
        if isinstance(budget, int):
            present = (leaf for leaf in arguments.leaves if isinstance(leaf, jax.Array))
            held = sum(size_of(leaf.addressable_data(0)) for leaf in present if leaf.committed)
            self._compiler.most_live_bytes = max(0, devices.stats().live - held) + budget
        with planning():
            call = self._compiler.whole(self._jaxpr, self._donated, 0, given).call
        chosen = zip(given, call.input_shardings[0], strict=True)
        return [
            *(own or xlas or devices.everywhere for own, xlas in chosen),
            *call.output_shardings,
        ]

    def _programs(
        self, chooser: Chooser, choice: Choice, run: Executor | Executable
    ) -> StepPrograms:
        graph = choice.layout.graph if choice.layout else self._graph
        labeller = StepLabeller(self._name, graph, _jax.argument_names(self._jaxpr))
        if isinstance(run, Executor):
            return run.programs(labeller, choice.facts)
        return labeller.whole(choice.facts, run.call, chooser.whole_peak_bytes)

    def _run(self, run: Executor | Executable, arguments: Arguments, sites: Sequence[int]) -> Any:
        if isinstance(run, Executor):
            return self._results_tree.unflatten(run(arguments, sites))
        return self._results_tree.unflatten(self._run_whole(run, arguments, sites))

    def _run_whole(
        self, whole: Executable, arguments: Arguments, sites: Sequence[int]
    ) -> Sequence[Any]:
        leaves = list(arguments.leaves)
        devices = self._devices
        # A call on one GPU copies NumPy arrays in by itself, without Python's help.
        takes_numpy = devices.first.platform != "cpu" and not devices.mesh
        for number in arguments.absent + arguments.astray:
            if not takes_numpy or type(leaves[number]) is not np.ndarray:
                leaves[number] = devices.put(leaves[number], self._graph.form(number))
        self._compiler.wait_for_pending_work(leaves)
        recorded = enter(sites[0]) if sites else 0
        with _jax.explicit_transfers():
            results = devices.run(whole.launch, leaves, whole.output_bytes)
        if sites:
            leave(recorded, sites[0])
        arguments.delete_host_arrays(self._donated)
        return results

    def _way(self, arguments: Arguments) -> _Way:
        """State is streamed wherever it lies now, and other arguments if they lie on the host."""
        if self._devices.mesh:
            arguments.expect_on_mesh()
        streamed = self._state | self._streamable.intersection(arguments.absent)
        if streamed not in self._ways:
            graph = replace(self._graph, streamed=streamed)
            chooser = Chooser(self._jaxpr, self._donated, graph, self._wishes, self._compiler)
            self._ways[streamed] = _Way(chooser)
        return self._ways[streamed]

    def _choose(self, way: _Way, arguments: Arguments, *, needs_room: bool = True) -> Choice:
        chooser, choice, peers = way.chooser, way.choice, self._devices.peers
        wanted = self._wishes.budget
        budget = wanted.now(peers) if isinstance(wanted, RisingShare) else wanted
        if choice and peers and needs_room:
            # A new plan would have to be agreed on, and the others don't know that it is needed.
            chooser.check_room_for(choice, arguments)
        if (
            not choice
            or not chooser.is_for_budget(choice, budget)
            or (needs_room and not chooser.has_room_for(choice, arguments))
        ):
            try:
                choice = chooser.choose(budget, arguments)
            except BudgetError as refusal:
                if isinstance(wanted, RisingShare):
                    refusal.add_note(SHORT_CALL_FIRST)
                raise
            way.choice, way.run, way.plan, way.programs = choice, None, None, None
            if isinstance(wanted, RisingShare):
                wanted.give(peers, choice.facts.budget_bytes)
        return choice
