"""Plans a program, compiles it, and holds XLA's own figure for it against the budget.

The passes only estimate. If the executable needs more than the budget, the program is planned again
for that much less.
"""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._ir import Candidate, flatten
from .._passes import Planner, Policy, emit
from .._sizes import Share, format_size
from .device import Devices, register_transfers
from .errors import BudgetError, too_high_a_peak, too_many_arguments
from .measure import Tuner, unmeasured
from .options import compiler_options
from .plan import Plan

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory|[Aa]utotun")
_MOST_ROUNDS = 5
_LEAST_MARGIN, _MOST_MARGIN, _LATER_MARGIN = 0.03, 0.08, 0.01
"""Of the free bytes, for what the estimate misses."""
_CUBLAS_BYTES = 32 << 20
"""Its workspace for any product that the autotuner gives it."""
_MOST_OVERESTIMATE = 1.2
"""A step that is estimated to need more, for its budget, isn't compiled as it is."""


class Compiled(NamedTuple):
    candidate: Candidate
    computation: Any
    need: int
    """On each device, with the arguments."""


class Program:
    """A step for one set of argument types."""

    def __init__(
        self, lowering: _jax.Lowering, policy: Policy, report: Callable[[str], None]
    ) -> None:
        self._lowering, self._policy, self._report = lowering, policy, report
        self._devices = devices = Devices(lowering)
        self._options = compiler_options(devices, lowering.options)
        self._graph = flatten(lowering.jaxpr, lowering.donated, devices.mesh, self._shardings())
        self._most_live_bytes: int | None = None
        self._jit: Compiled | None = None

    def fit(self, wanted: int | Share | None) -> tuple[Any, Plan]:
        """The lowered program, which has been compiled, and its plan."""
        if isinstance(wanted, Share):
            budget = wanted.of(self._as_jit().need)
        else:
            budget = wanted or self._devices.limit()
        # The arguments are taken to be in the pool already.
        others = max(0, self._devices.live_bytes() - self._graph.argument_bytes)
        self._most_live_bytes = others + budget
        chosen = self._within(budget)
        if size := chosen.candidate.offloaded_bytes:
            self._devices.reserve_on_host(size)
        jit_bytes = self._jit.need if self._jit else self._estimate(self._unchanged)
        plan = Plan.of(
            chosen.candidate, budget_bytes=budget, jit_bytes=jit_bytes, peak_bytes=chosen.need
        )
        return chosen.computation, plan

    def _within(self, budget: int) -> Compiled:
        graph, names = self._graph, _jax.argument_names(self._lowering.jaxpr)
        held = graph.argument_bytes + sum(graph.new_bytes[value] for value in graph.results)
        if held > budget and not (self._jit and self._jit.need <= budget):
            raise BudgetError(too_many_arguments(graph, names, held, budget), self._minimum_bytes)
        may_fit = self._jit or self._estimate(self._unchanged) <= _MOST_OVERESTIMATE * budget
        if may_fit and self._as_jit().need <= budget:
            return self._as_jit()

        free_bytes = 2 * budget - self._devices.with_spare(budget) - graph.given_bytes
        # The holes that XLA leaves between its buffers go by the largest one.
        holes = max(_LEAST_MARGIN * free_bytes, max(graph.new_bytes, default=0) * 2 / 3)
        library = min(_CUBLAS_BYTES, free_bytes / 4) if self._devices.is_gpu else 0
        aim = int(free_bytes - min(holes, _MOST_MARGIN * free_bytes) - library)
        for _ in range(_MOST_ROUNDS):
            if not (candidate := self._plan(partial(self._planner.plan, graph, aim), aim)):
                break
            compiled = self._compile(candidate)
            if (excess := self._devices.with_spare(compiled.need) - budget) <= 0:
                return compiled
            aim = min(aim, candidate.peak_bytes) - excess - int(free_bytes * _LATER_MARGIN)

        need = self._estimate(self._leanest)
        if need <= budget:
            need = self._compiled_leanest.need
        if self._devices.with_spare(need) <= budget:
            return self._compiled_leanest
        # Where planning gains little, one value is the peak, and XLA may fuse it away.
        if 2 * need > self._estimate(self._unchanged) and self._as_jit().need <= budget:
            return self._as_jit()
        need = self._devices.with_spare(need)
        message = too_high_a_peak(self._leanest, names, need, budget, self._policy)
        raise BudgetError(message, self._minimum_bytes)

    def _minimum_bytes(self) -> int:
        self._most_live_bytes = None
        lean = max(self._estimate(self._leanest), self._compiled_leanest.need)
        return self._devices.with_spare(lean)

    @cached_property
    def _planner(self) -> Planner:
        offloads = self._policy in ("auto", "offload")
        can_offload = offloads and (self._graph.holds_only_arrays or not self._graph.mesh)
        hardware = self._devices.hardware(offloads=offloads)
        return Planner(hardware, self._policy, self._devices.host_bytes() if can_offload else 0)

    @cached_property
    def _unchanged(self) -> Candidate:
        return Planner(self._devices.hardware(offloads=False), "none", 0).unchanged(self._graph)

    @cached_property
    def _leanest(self) -> Candidate:
        """From estimates alone, so that a refusal is quick and each budget finds the same."""
        self._report("looking for the least budget")
        self._planner.learn({})
        return self._planner.leanest(self._graph)

    @cached_property
    def _compiled_leanest(self) -> Compiled:
        return self._compile(self._leanest)

    def _plan(self, plan: Callable[[], Candidate | None], free_bytes: int) -> Candidate | None:
        """Plans again for as long as that brings convolutions whose workspaces were guessed."""
        known = dict(self._planner.workspaces)
        assert self._most_live_bytes
        tuner = Tuner(self._devices, self._options, self._most_live_bytes)
        while True:
            self._report(f"planning for {format_size(max(0, free_bytes))} beside the arguments")
            candidate = plan()
            if not candidate or not (new := unmeasured(candidate, known)):
                return candidate
            self._report(f"compiling {len(new):,} convolutions")
            for key, (graph, op) in new.items():
                known[key] = tuner.workspaces(graph, op, free_bytes)
            self._planner.learn(known)

    def _as_jit(self) -> Compiled:
        """Just what `jax.jit` would compile."""
        if not self._jit:
            self._report("compiling the step as it is")
            lowering = self._lowering
            self._jit = self._compiled(self._unchanged, lowering.jaxpr, lowering.options)
        return self._jit

    def _compile(self, candidate: Candidate) -> Compiled:
        self._report("compiling the plan")
        if candidate.offloaded_bytes:
            register_transfers(self._devices.first)
        return self._compiled(candidate, emit(candidate, self._lowering.jaxpr), self._options)

    def _compiled(self, candidate: Candidate, jaxpr: _jax.Jaxpr, options: Any) -> Compiled:
        computation = self._lowering.lower(jaxpr, options)
        try:
            with self._devices.tuning_within(self._most_live_bytes):
                memory = computation.compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if not (self._devices.is_gpu and _OUT_OF_MEMORY.search(str(error))):
                raise
            # Even one operation's trial takes more than there is.
            need = max(self._estimate(candidate), self._most_live_bytes or 0)
            return Compiled(candidate, computation, int(need * (1 + _LEAST_MARGIN)))
        need = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        need += memory.output_size_in_bytes - memory.alias_size_in_bytes
        self._report(
            f"it needs {format_size(need)}, estimated {format_size(self._estimate(candidate))}"
        )
        return Compiled(candidate, computation, need)

    def _estimate(self, candidate: Candidate) -> int:
        return candidate.graph.given_bytes + candidate.peak_bytes

    def _shardings(self) -> list[Any]:
        """On a mesh, an argument that has none is taken to lie on every device."""
        if not (mesh := self._devices.mesh):
            return []
        everywhere, count = jax.NamedSharding(mesh, jax.P()), len(self._lowering.donated)
        shardings = self._lowering.shardings
        return [*(own or everywhere for own in shardings[:count]), *shardings[count:]]
