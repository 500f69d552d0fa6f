"""Decides how a step runs within a budget: whole, or by a layout that is made or read from disk."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax

from .. import _jax
from .._ir import CONVOLUTION, LIBRARY_CALLS, Graph, Stage, Value, can_be_tried, make_stage
from .._passes import Policy
from .._sizes import Share, format_size
from ..plan._layout import Layout
from ..plan._planner import Planner
from ..plan._stored import from_values, to_values
from ..plan._summary import Plan, summarise, summarise_whole
from ..pool._arena import padded
from ..pool._library import UNLIMITED
from ..record._recorder import planning
from ..record._steps import StepFacts
from ._arguments import Arguments
from ._cache import DiskCache
from ._compiler import Compiler, Executable
from ._meter import DeviceMeter
from ._replays import choose_replays
from ._room import Room, left_in_pool
from ._share import RisingShare

# XLA takes many minutes over a longer step, so it is compiled whole only if it may well fit.
_MOST_OPS_COMPILED_IN_VAIN = 30_000
# A share is of XLA's own figure, which is worth a longer wait.
_MOST_OPS_COMPILED_FOR_SHARE = 100_000
_HOPELESS_NEED_PER_BUDGET = 1.5
_CACHED_ROOMS_PER_BUDGET = 64
_EDGES_TO_TUNE = 4
_GUARD_BYTES = 128 << 20
_SMALL_ROOM = 256 << 20


@dataclass(frozen=True)
class Wishes:
    budget: int | RisingShare | None
    policy: Policy
    offload_state: bool
    always_streamed: frozenset[Value] = frozenset()
    """Arguments that stay below the device whatever room there is, since others count on it."""


@dataclass(frozen=True)
class Choice:
    layout: Layout | None
    """None for the whole step as one executable."""
    extent: int
    """What it takes beside the graph's given bytes, holes included."""
    facts: StepFacts
    replays: Mapping[Stage, float] = field(default_factory=dict)
    """The stages that run as CUDA graphs, with their times."""


class Chooser:
    def __init__(
        self,
        jaxpr: _jax.Jaxpr,
        donated: Sequence[int],
        graph: Graph,
        wishes: Wishes,
        compiler: Compiler,
    ) -> None:
        self._jaxpr, self._donated, self._graph, self._policy = jaxpr, donated, graph, wishes.policy
        self._must_stream = bool(wishes.always_streamed)
        self._compiler, self._devices = compiler, compiler.devices
        self._cache = DiskCache(compiler.device)
        self._meter = DeviceMeter(compiler, self._cache)
        self._planner = Planner(graph, self._policy, self._meter, keeps_state=not self._must_stream)

    @property
    def whole(self) -> Executable:
        return self._compiler.whole(self._jaxpr, self._donated, self._largest_call_bytes)

    @property
    def whole_peak_bytes(self) -> int:
        """With the arguments that XLA leaves out of its need, because they are unused."""
        return self._graph.argument_bytes + self.whole.working_bytes

    def choose(self, wanted: int | Share | None, arguments: Arguments) -> Choice:
        graph = self._graph
        with self._within(wanted if isinstance(wanted, int) else None, arguments):
            hopeless_need = self._hopeless_need(wanted, arguments)
            need = hopeless_need or self.whole.argument_bytes + self.whole.working_bytes
        budget = self._budget_bytes(wanted, need)
        if isinstance(wanted, Share):
            budget = self._most_of_any_process(budget)
        facts = StepFacts(budget, need, 0, 0)
        room = self._room(facts.budget_bytes, arguments)

        working = need - graph.argument_bytes if hopeless_need else self.whole.working_bytes
        working = self._most_of_any_process(working)
        whole_extent = working + padded(1) * len(graph.results) + graph.bytes_of(graph.streamed)
        if self._must_stream:
            whole_extent = UNLIMITED
        if graph.argument_bytes + working <= room.budget and whole_extent <= room.in_pool:
            return Choice(None, whole_extent, facts)
        if not graph.ops or not graph.can_be_cut:
            raise room.refusal(whole_extent, None, self._policy)

        room = self._less_constants(room)
        while True:
            with self._within(facts.budget_bytes, arguments):
                layout = self._lay_out(room)
                extent = self._most_of_any_process(layout.extent)
                replays = self._replays(layout, arguments) if extent <= room.most else {}
            # Other threads make arrays meanwhile.
            planned_for = room
            room = self._less_constants(self._room(facts.budget_bytes, arguments))
            if not room.most < extent <= planned_for.most:
                break
        if extent > room.most or layout.stored_bytes > room.host_limit:
            raise room.refusal(whole_extent, layout, self._policy)
        facts = replace(
            facts, offloaded_bytes=layout.offloaded_bytes, recomputed_ops=layout.recomputed_ops
        )
        self._warn_if_untuned(layout)
        return Choice(layout, layout.extent, facts, replays)

    def is_for_budget(self, choice: Choice, wanted: int | Share | None) -> bool:
        """Without a budget of its own, a step follows the pool's limit."""
        return choice.facts.budget_bytes == self._budget_bytes(wanted, choice.facts.jit_bytes)

    def has_room_for(self, choice: Choice, arguments: Arguments) -> bool:
        return choice.extent + self._absent_bytes(arguments) <= left_in_pool(self._devices)

    def check_room_for(self, choice: Choice, arguments: Arguments) -> None:
        if not self.has_room_for(choice, arguments):
            needed = choice.extent + self._absent_bytes(arguments)
            left = max(0, left_in_pool(self._devices))
            raise MemoryError(
                f"This step's plan takes {format_size(needed)} beside its arguments, and process "
                f"{jax.process_index()} has {format_size(left)} left on a device.\n"
                "Delete other arrays, or give the step a smaller budget."
            )

    def timed(self, choice: Choice, arguments: Arguments) -> Plan:
        budget, need = choice.facts.budget_bytes, choice.facts.jit_bytes
        graph, meter = self._graph, self._meter
        with self._within(budget, arguments):
            if layout := choice.layout:
                stages = [action for action in layout.schedule if isinstance(action, Stage)]
                measured = meter.seconds(layout.graph, stages, tuned=layout.tuned)
                each = {**layout.costs.seconds, **measured, **choice.replays}
                return summarise(budget, need, layout, replace(layout.costs, seconds=each))
            timing = None
            if graph.holds_only_arrays and can_be_tried(graph.ops):
                timing = meter.time(self.whole, list(map(graph.form, graph.arguments)))
        if not timing:
            return self.untimed(choice)
        return summarise_whole(budget, need, graph, self.whole_peak_bytes, timing.seconds)

    def untimed(self, choice: Choice) -> Plan:
        budget, need = choice.facts.budget_bytes, choice.facts.jit_bytes
        if choice.layout:
            return summarise(budget, need, choice.layout, choice.layout.costs)
        seconds = self._meter.hardware.estimate(self._graph, self._as_one_stage)
        return summarise_whole(budget, need, self._graph, self.whole_peak_bytes, seconds)

    def _replays(self, layout: Layout, arguments: Arguments) -> Mapping[Stage, float]:
        if self._compiler.device.platform != "gpu" or self._devices.count > 1:
            return {}
        taken = layout.extent + self._absent_bytes(arguments)
        spare = left_in_pool(self._devices, self._devices.obtainable()) - taken
        return choose_replays(layout, self._meter, spare)

    def _warn_if_untuned(self, layout: Layout) -> None:
        if not self._meter.hardware.tunes:
            return
        convolving = [
            stage
            for stage in layout.costs.seconds
            if any(op.name == CONVOLUTION for op in stage.ops)
        ]
        compiled = self._compiler.stages(layout.graph, convolving, tuned=layout.tuned)
        if any(made.lacked_room or not layout.tuned for made in compiled):
            warnings.warn(
                "This budget leaves XLA no room to try out convolution algorithms, and its default "
                "ones can be a hundred times slower. Raise the budget a little.",
                stacklevel=6,
            )

    def _hopeless_need(self, wanted: int | Share | None, arguments: Arguments) -> int | None:
        """The planner's estimate of what `jax.jit` needs, if XLA isn't worth asking."""
        graph = self._graph
        is_share = isinstance(wanted, Share)
        most_ops = _MOST_OPS_COMPILED_FOR_SHARE if is_share else _MOST_OPS_COMPILED_IN_VAIN
        if len(graph.ops) <= most_ops or not graph.can_be_cut or graph.mesh:
            return None
        known = self._budget_bytes(None if is_share else wanted, 0)
        room = self._less_constants(self._room(known, arguments))
        need = graph.argument_bytes + self._planner.prepare(room.aim).unmanaged_peak[0]
        return need if need > _HOPELESS_NEED_PER_BUDGET * self._budget_bytes(wanted, need) else None

    def _most_of_any_process(self, size: int) -> int:
        return max(self._devices.peers.gather(size))

    def _lay_out(self, room: Room) -> Layout:
        """Of several processes the first plans, and all place the blocks of its schedule."""
        if not (peers := self._devices.peers):
            return self._plan_or_recall(room)
        if len(set(peers.gather(len(self._graph.ops)))) > 1:
            raise ValueError(
                "The processes have traced different steps.\n"
                "Call the same fitted function, on the same shapes, in each of them."
            )
        values = peers.from_first(lambda: to_values(self._plan_or_recall(room)))
        return from_values(values, self._planner, self._meter, room.aim)

    def _plan_or_recall(self, room: Room) -> Layout:
        if not self._cache:
            return self._planner.lay_out(room.aim)
        graph = self._graph
        key = (
            "plan",
            self._compiler.identities.digest(graph, self._as_one_stage),
            # A layout names values by their numbers.
            (len(graph.avals), self._as_one_stage.reads, [op.outputs for op in graph.ops]),
            (graph.arguments, dict(graph.overwrites), sorted(graph.streamed)),
            (self._policy, self._must_stream, room.host_limit, room.budget),
            room.aim * _CACHED_ROOMS_PER_BUDGET // room.budget,
        )
        if values := self._cache.read(*key):
            layout = from_values(values, self._planner, self._meter, room.aim)
            if layout.extent <= room.most:
                return layout
        layout = self._planner.lay_out(room.aim)
        if layout.extent <= room.most:
            self._cache.write(to_values(layout), *key)
        return layout

    @cached_property
    def _largest_call_bytes(self) -> int:
        calls = (op for op in self._graph.ops if op.name in LIBRARY_CALLS)
        return max((self._graph.bytes_of(set(op.inputs + op.outputs)) for op in calls), default=0)

    @cached_property
    def _as_one_stage(self) -> Stage:
        return make_stage(self._graph, self._graph.ops, self._graph.results)

    def _budget_bytes(self, wanted: int | Share | None, need: int) -> int:
        return (
            wanted.of(need) if isinstance(wanted, Share) else wanted or self._devices.stats().limit
        )

    def _room(self, budget: int, arguments: Arguments) -> Room:
        graph, absent = self._graph, self._absent_bytes(arguments)
        arrays = len(graph.given) + len(graph.stored)
        return Room.measure(self._devices, budget, graph.given_bytes, absent, arrays)

    def _less_constants(self, room: Room) -> Room:
        """The executor puts the arrays that the step closes over in the pool too."""
        graph = self._graph
        absent = (
            padded(graph.sizes[value])
            for value, array in graph.constants.items()
            if not isinstance(array, jax.Array) or (graph.mesh and not array.committed)
        )
        return replace(room, in_pool=room.in_pool - sum(absent))

    def _absent_bytes(self, arguments: Arguments) -> int:
        """Of the given arguments that aren't in the pool yet, less the streamed ones that are."""
        graph, sizes = self._graph, self._graph.sizes
        absent = arguments.absent + arguments.astray
        coming = sum(padded(sizes[value]) for value in absent if value not in graph.streamed)
        return coming - graph.bytes_of(graph.streamed.difference(absent))

    @contextmanager
    def _within(self, budget: int | None, arguments: Arguments) -> Iterator[None]:
        """Compiling and timing are part of a call, so the budget holds for them too."""
        absent = self._graph.given.intersection(arguments.absent + arguments.astray)
        present = self._graph.given_bytes - self._graph.bytes_of(absent)
        stats = self._devices.stats()
        most = max(0, stats.live - present) + budget if budget else UNLIMITED
        self._compiler.most_live_bytes = most
        to_tune = _EDGES_TO_TUNE * self._largest_call_bytes + _GUARD_BYTES
        self._compiler.is_cramped = min(most, stats.limit) - stats.live < to_tune
        room = (budget or UNLIMITED) - self._graph.given_bytes
        self._compiler.has_small_room = room < _SMALL_ROOM
        try:
            with planning():
                yield
        finally:
            self._devices.trim()
