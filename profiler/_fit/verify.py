"""Plans a program, compiles it, and holds XLA's own figure for it against the budget.

The passes only estimate. If the executable needs more than the budget, the program is planned again
for that much less.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._ir import Candidate, Graph, Op, Value, can_be_tried, flatten
from .._passes import Kernel, Planner, Policy, fuse_attention, packed_need
from .._sizes import Share, format_size
from ..pool._bindings import can_offload
from .compiler import Compiled, Compiler
from .device import Devices
from .errors import Budget, BudgetError, Refusal
from .executable import Executable, Summary
from .facts import facts_of
from .hardware import attention_support, hardware_of
from .measure import Tuner, unmeasured
from .offload import new_results, streamable, streams_of
from .plan import Plan
from .xla_options import compiler_options

_MOST_ROUNDS = 5
_MARGIN, _LATER_MARGIN, _LARGE_MISS, _WILD_MISS = 0.02, 0.01, 0.08, 0.25
"""Shares of the free bytes, for errors of the estimate. A wild miss shows that XLA has stored
values that were expected to be fused into their reductions."""
_MARGIN_WITH_STREAMS = 0.05
"""The holes between streamed arrays are harder to predict."""
_MOST_OVERESTIMATE = 1.15
"""A step that is estimated to need over so many times its budget isn't compiled unchanged."""
_QUICK_EFFORT = 0.3
"""The planner's effort in the search for the least budget, so that `BudgetError` comes quickly."""
_CURVE_STEPS = (0, 0.1, 0.25, 0.45, 0.7)
"""Where the curve's budgets lie between the least one and jax.jit's need."""
_LEAST_FREE_BYTES_FOR_CUBLAS = 256 << 20
_MEASURED_KERNELS_IN_FREE_BYTES = 12
"""A smaller kernel's workspace is only guessed, until an executable turns out too large."""


class FitOptions(NamedTuple):
    most_bytes: int | None
    shares: tuple[Share, ...]
    policy: Policy
    offload_state: bool
    always_streamed: frozenset[Value]

    def budget(self, jit_bytes: int, devices: Devices) -> int:
        """The least of the budgets that were given, or else all that the devices may hold."""
        sizes = [share.of(jit_bytes) for share in self.shares]
        sizes += [self.most_bytes] if self.most_bytes else []
        return min(sizes) if sizes else devices.limit()


class Program:
    """A step for one set of argument types."""

    def __init__(
        self,
        lowering: _jax.Lowering,
        devices: Devices,
        options: FitOptions,
        report: Callable[[str], None],
    ) -> None:
        self._lowering, self._devices, self._options = lowering, devices, options
        self._report, self._names = report, _jax.argument_names(lowering.jaxpr)
        platform = _jax.lowering_platform(devices.first)
        graph = flatten(
            lowering.jaxpr, lowering.donated, devices.mesh, self._shardings(), platform=platform
        )
        self._agree(len(graph.ops))
        streamed, self._unstreamed_state = frozenset[Value](), 0
        self._new_results = frozenset[Value]()
        if options.offload_state and graph.holds_only_arrays:
            host_limit = min(devices.peers.gather(devices.host_limit()))
            streamed, self._unstreamed_state = streamable(graph, lowering.absent, host_limit)
            self._new_results = new_results(graph)
        self._graph = replace(graph, streamed=streamed | options.always_streamed)
        self._compiler = Compiler(lowering, devices, report)
        self._jit: Compiled | None = None

    def fit(self, *, with_jit_bytes: bool) -> Executable:
        """Plans and compiles it. `with_jit_bytes` also compiles it unchanged, to learn its need."""
        jit_bytes = self._as_jit().need if with_jit_bytes or self._options.shares else 0
        total = self._options.budget(jit_bytes, self._devices)
        budget = self._budget(min(self._devices.peers.gather(total)))
        while True:
            try:
                chosen = self._within(budget)
            except BudgetError:
                if not self._new_results:
                    raise
                self._stream_new_results()
                continue
            # Other threads make arrays meanwhile.
            budget = self._budget(budget.total)
            if chosen.need_in_pool <= budget.in_pool:
                return self._executable(chosen, budget)

    def curve(self) -> list[Plan]:
        """Plans for rising budgets. Only the two ends are compiled, and all times are scaled to the
        last one's."""
        jit = self._as_jit()
        whole = Plan.of(self._unchanged, self._names, jit.need, jit.need, jit.need)
        if jit.computation:
            whole = self._executable(jit, self._budget(jit.need)).timed_plan()
        least, plans, graphs = self._minimum_bytes(), [], self._graphs()
        for step in _CURVE_STEPS if least < jit.need else ():
            budget = int(least + step * (jit.need - least))
            most = self._with_margin(budget - self._devices.spare(budget))
            self._report(f"planning for {format_size(budget)}")
            tries = (self._quick_planner.plan_with_holes(graph, most) for graph in graphs if step)
            found = next(filter(None, tries), None)
            peak = packed_need(found) if found else self._compiled_leanest.need
            plan = Plan.of(found or self._leanest, self._names, budget, jit.need, peak)
            plans.append(
                replace(plan, seconds=plan.seconds * whole.seconds / self._unchanged.seconds)
            )
        return [*plans, whole]

    def _stream_new_results(self) -> None:
        """Leaves all new results on the host, since the step that follows needs the device."""
        graph, options, results = self._graph, self._options, self._new_results
        self._new_results = frozenset()
        host_bytes = min(self._devices.peers.gather(self._devices.host_bytes()))
        if graph.bytes_of(results) + graph.state_bytes_on_host > host_bytes:
            self._unstreamed_state += graph.bytes_of(results)
            return
        self._graph = replace(graph, streamed=graph.streamed | results)
        self._options = options._replace(always_streamed=options.always_streamed | results)
        for name in ("_quick_planner", "_leanest", "_compiled_leanest"):
            vars(self).pop(name, None)

    def _budget(self, total: int) -> Budget:
        devices = self._devices
        present = self._graph.bytes_of(devices.present(self._lowering))
        self._compiler.most_live_bytes = max(0, devices.live_bytes() - present) + total
        in_pool = devices.free_bytes() + present - devices.rounding(self._lowering)
        return Budget(total, min(devices.peers.gather(in_pool)), devices.spare(total))

    def _within(self, budget: Budget) -> Compiled:
        graph = self._graph
        kept = (value for value in graph.results if value not in graph.stored)
        held = graph.resident_bytes + sum(graph.new_bytes[value] for value in kept)
        if held > budget.most and not (self._jit and self._fits_as_jit(budget)):
            message = self._refusal(budget).for_arguments(held)
            raise BudgetError(message, self._minimum_bytes)
        may_fit = self._jit or self._unchanged.need_bytes <= _MOST_OVERESTIMATE * budget.most
        if may_fit and self._fits_as_jit(budget):
            return self._as_jit()
        for variant in self._graphs():
            if compiled := self._search(variant, budget):
                return compiled

        leanest, need = self._leanest, self._leanest.need_bytes
        if need <= budget.most:
            leanest, need = self._compiled_leanest.candidate, self._compiled_leanest.need
            if need <= budget.for_plan and self._compiled_leanest.need_in_pool <= budget.in_pool:
                return self._compiled_leanest
            # Only what XLA adds to the estimate is missing, which finer tiles may make up for.
            if leanest.costs.hardware.finest_tile_bytes:
                added = max(0, need - packed_need(leanest))
                if compiled := self._search(graph, budget, finest=True, expected_excess=added):
                    return compiled
        # Where planning gains little, one value is the peak, and XLA may fuse it away.
        if 2 * need > self._unchanged.need_bytes and self._fits_as_jit(budget):
            return self._as_jit()
        message = self._refusal(budget).for_peak(leanest, self._devices.with_spare(need))
        raise BudgetError(message, self._minimum_bytes)

    def _graphs(self) -> list[Graph]:
        """The graph with fused attention, and then without: that has finer tiles, and may need
        less."""
        # The kernel computes the weights again for their gradient.
        recomputes = self._options.policy in ("auto", "recompute")
        if not recomputes or not (is_supported := attention_support(self._devices)):
            return [self._graph]
        return list(dict.fromkeys([fuse_attention(self._graph, is_supported), self._graph]))

    def _search(
        self, graph: Graph, budget: Budget, *, finest: bool = False, expected_excess: int = 0
    ) -> Compiled | None:
        """Plans and compiles, for less each round, until XLA's own figure fits the budget."""
        most = min(budget.for_plan, budget.in_pool)
        given = graph.given_bytes
        free_bytes = most - given
        with_cublas = free_bytes >= _LEAST_FREE_BYTES_FOR_CUBLAS
        planner = self._planner(with_cublas=with_cublas, finest=finest)
        most, candidate, scratch = self._with_margin(most) - expected_excess, None, 0
        for _ in range(_MOST_ROUNDS):
            if not (candidate := self._plan(planner, graph, most, candidate)):
                return None
            compiled = self._compiler.planned(candidate)
            excess = max(compiled.need - budget.for_plan, compiled.need_in_pool - budget.in_pool)
            if excess <= 0:
                return compiled
            # A small kernel may have a large workspace.
            others = unmeasured(candidate, planner.kernels, 0, repeated=False)
            if others and excess > _LARGE_MISS * free_bytes:
                found = self._measure(planner, others, candidate.free_bytes)
                largest = max((kernel.workspace for kernel in found), default=0)
                excess -= int(max(0, largest - planner.hardware.usual_workspace_bytes))
            is_wild = excess - compiled.scratch > _WILD_MISS * free_bytes
            if is_wild and planner.hardware.fuses_reductions:
                kernels = planner.kernels
                planner = self._planner(with_cublas=with_cublas, finest=finest, fused=False)
                planner.learn(kernels)
                other = planner.plan_with_holes(graph, most)
                if other and other.digest != candidate.digest:
                    candidate = other
                    continue
            # Shrink the target in proportion, since a wild miss can exceed all that was planned
            # for. Scratch memory that stayed the same in a smaller plan won't shrink.
            rest = max(1, free_bytes - scratch) if compiled.scratch == scratch else free_bytes
            planned = min(most, packed_need(candidate)) - given
            most = given + planned * rest // (rest + max(0, excess))
            most -= int(free_bytes * _LATER_MARGIN)
            scratch = compiled.scratch
        return None

    def _with_margin(self, size: int) -> int:
        margin = _MARGIN_WITH_STREAMS if self._graph.streamed else _MARGIN
        return size - int(margin * (size - self._graph.given_bytes))

    def _plan(
        self, planner: Planner, graph: Graph, most: int, like: Candidate | None
    ) -> Candidate | None:
        """Plans, measures the large kernels that were only guessed, and repeats until none is
        left."""
        while True:
            self._report(f"planning for {format_size(max(0, most))}")
            is_first = like is None
            if not (like := planner.plan_with_holes(graph, most, like=like)):
                return None
            self._agree(like.digest if self._devices.peers else 0)
            least = like.free_bytes / _MEASURED_KERNELS_IN_FREE_BYTES
            if not (new := unmeasured(like, planner.kernels, least, repeated=is_first)):
                return like
            self._measure(planner, new, like.free_bytes)

    def _measure(
        self, planner: Planner, ops: Mapping[Hashable, tuple[Graph, Op]], free_bytes: int
    ) -> list[Kernel]:
        """Measures these kernels for the planner. Returns the fastest algorithm of each."""
        assert self._compiler.most_live_bytes is not None
        self._report(f"compiling {len(ops):,} kernels")
        options = compiler_options(self._devices, planner.hardware, self._lowering.options)
        tuner = Tuner(self._devices, options, self._compiler.most_live_bytes)
        found = {key: tuner.kernels(graph, op, free_bytes) for key, (graph, op) in ops.items()}
        planner.learn({**planner.kernels, **found})
        return [kernels[0] for kernels in found.values()]

    def _planner(
        self, *, with_cublas: bool, effort: float = 1, fused: bool = True, finest: bool = False
    ) -> Planner:
        policy, graph, host_bytes = self._options.policy, self._graph, 0
        offloads = policy in ("auto", "offload") and (graph.holds_only_arrays or not graph.mesh)
        hardware = hardware_of(self._devices, offloads=offloads or bool(graph.streamed))
        if not with_cublas:
            hardware = replace(hardware, product_workspace_bytes=0)
        if finest and hardware.finest_tile_bytes:
            hardware = replace(hardware, least_tile_bytes=hardware.finest_tile_bytes)
        hardware = replace(hardware, fuses_reductions=fused)
        if offloads:
            host_bytes = min(self._devices.peers.gather(self._devices.host_bytes()))
        return Planner(hardware, policy, host_bytes, self._options.always_streamed, effort)

    @cached_property
    def _unchanged(self) -> Candidate:
        return Planner(hardware_of(self._devices, offloads=False), "none", 0).unchanged(self._graph)

    @cached_property
    def _quick_planner(self) -> Planner:
        return self._planner(with_cublas=False, effort=_QUICK_EFFORT)

    @cached_property
    def _leanest(self) -> Candidate:
        """The plan that needs least. It uses only estimates, so that a refusal is quick and every
        budget finds the same one."""
        self._report("looking for the least budget")
        return self._quick_planner.leanest(self._graph)

    @cached_property
    def _compiled_leanest(self) -> Compiled:
        compiled = self._compiler.planned(self._leanest)
        excess = compiled.need - packed_need(self._leanest)
        if compiled.computation and excess > self._leanest.peak_bytes:
            planner = self._planner(with_cublas=False, effort=_QUICK_EFFORT, fused=False)
            other = self._compiler.planned(planner.leanest(self._graph))
            return other if other.computation and other.need < compiled.need else compiled
        if compiled.computation or not self._devices.is_cuda:
            return compiled
        if self._leanest.convolves:
            warnings.warn(
                "This budget leaves XLA no memory to try out convolution algorithms, and its "
                "default ones can be a hundred times slower. Raise the budget a little.",
                stacklevel=2,
            )
        return self._compiler.planned(self._leanest, tuned=False)

    def _minimum_bytes(self) -> int:
        graph, self._compiler.most_live_bytes = self._graph, None
        need = max(self._leanest.need_bytes, self._compiled_leanest.need_in_pool)
        arrays = len(graph.given) + len(graph.stored)
        scattered = need + self._devices.scattering(arrays, graph.given_bytes)
        return max(scattered, self._devices.with_spare(need))

    def _fits_as_jit(self, budget: Budget) -> bool:
        if self._options.always_streamed:
            return False
        jit = self._as_jit()
        return (
            bool(jit.computation)
            and jit.need <= budget.total
            and jit.need_in_pool <= budget.in_pool
        )

    def _as_jit(self) -> Compiled:
        self._jit = self._jit or self._compiler.as_jit(self._unchanged)
        return self._jit

    def _executable(self, chosen: Compiled, budget: Budget) -> Executable:
        candidate, graph = chosen.candidate, chosen.candidate.graph
        jit_bytes = self._jit.need if self._jit else self._unchanged.need_bytes
        sizes = budget.total, jit_bytes, chosen.need
        plan = Plan.of(candidate, self._names, *sizes, is_jit_estimated=not self._jit)
        streams = streams_of(graph, self._lowering)
        as_jit, on_gpu = self._jit and self._jit.computation, self._devices.is_cuda
        summary = Summary(
            plan=plan,
            facts=facts_of(candidate, plan, self._unchanged, as_jit, self._names, on_gpu=on_gpu),
            is_unchanged=chosen is self._jit,
            options=chosen.options,
            working_bytes=chosen.working,
            temporary_bytes=chosen.computation.compile().memory_analysis().temp_size_in_bytes,
            argument_sizes=graph.sizes[: len(graph.arguments)],
            streamed=frozenset((*streams.avals, *graph.state_on_host.values()) if streams else ()),
            host_bytes=candidate.host_bytes,
            can_be_tried=self._graph.holds_only_arrays and can_be_tried(self._graph.ops),
            is_for_less=budget.in_pool < (1 - _MARGIN) * budget.for_plan,
        )
        return Executable(chosen.computation, self._devices, summary, streams)

    def _refusal(self, budget: Budget) -> Refusal:
        options = self._options
        return Refusal(
            self._graph,
            self._names,
            budget,
            options.policy,
            options.offload_state,
            self._unstreamed_state,
            can_offload(self._devices.first),
        )

    def _agree(self, figure: int) -> None:
        """Raises unless every process has the same figure."""
        if len(set(self._devices.peers.gather(figure))) > 1:
            raise ValueError(
                "The processes have traced different steps.\n"
                "Call the same fitted function, on the same shapes, in each of them."
            )

    def _shardings(self) -> list[Any]:
        """The arguments' and results' shardings on a mesh. An argument without one is
        replicated."""
        if not (mesh := self._devices.mesh):
            return []
        everywhere, count = jax.NamedSharding(mesh, jax.P()), len(self._lowering.donated)
        shardings = self._lowering.shardings
        return [*(sharding or everywhere for sharding in shardings[:count]), *shardings[count:]]
