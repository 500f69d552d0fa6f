"""Chooses a split by estimates, and lets the compiler have the last word on whether it fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from .._fit import BudgetError
from .._sizes import format_size
from ..pool._xla import arena_of, is_installed
from .description import Cluster
from .fitted_stage import TooSmallError
from .layers import find_layers
from .pipeline import Pipeline
from .prices import MemoryOptions
from .search import Candidate, FixedCounts, Search
from .tables import tabulate
from .trace import TrainingStep

_MOST_TRIES = 4
_MOST_OPS_COMPILED = 30_000
_MOST_CPU_TFLOPS = 1
_HEADROOM = 1.02


@dataclass(frozen=True)
class Choice:
    ranked: Sequence[Candidate]
    pipeline: Pipeline | None
    """The fastest candidate's, if it was compiled."""


class Driver:
    def __init__(
        self, step: TrainingStep, cluster: Cluster, options: MemoryOptions, fixed: FixedCounts
    ) -> None:
        self.step, self.cluster, self.options, self.fixed = step, cluster, options, fixed
        self.layers = find_layers(step.probe)
        self._tables = tabulate(step, self.layers, cluster.hardware)
        # Batch normalisation would turn a microbatch of one example into zeros.
        self._least_examples = min(step.batch_size, 1 + step.has_batch_statistics)
        self.search = self.search_for(fixed)
        if not self.search.shapes:
            counts = ", ".join(
                f"{count:,} {name}" for name, count in fixed._asdict().items() if count
            )
            raise ValueError(
                f"There is no split with {counts} for a batch of {step.batch_size:,}, "
                f"{len(self.layers):,} layers and {cluster.devices:,} devices.\nReplicas times "
                "microbatches has to divide the batch, and each stage takes a layer and a device."
            )

    def search_for(self, fixed: FixedCounts) -> Search:
        return Search(self._tables, self.cluster, self.step.batch_size, self._least_examples, fixed)

    def choose(self, compiles: bool | None) -> Choice:
        options = allowed = self.options
        for _ in range(_MOST_TRIES):
            if not (ranked := self.search.best(allowed)):
                break
            try:
                return self._checked(ranked, options.budget, compiles)
            except TooSmallError as error:
                # The estimates were that much too low for this stage, and will be for similar ones.
                estimate = ranked[0].prices[error.stage].least
                allowed = replace(options, budget=int(estimate * options.budget / error.needed))

        least, leanest = self.search.leanest(options)
        if not self._compiles(max(least, options.budget), compiles):
            if least > options.budget:
                raise self._refusal(least, leanest)
            return Choice([leanest], None)
        try:
            return self._checked([leanest], options.budget, True)
        except TooSmallError as error:
            raise self._refusal(int(_HEADROOM * error.needed), leanest) from None

    def _checked(self, ranked: Sequence[Candidate], budget: int, compiles: bool | None) -> Choice:
        if not self._compiles(budget, compiles):
            return Choice(ranked, None)
        return Choice(ranked, Pipeline(self.step, ranked[0], self.cluster, self.options))

    def _compiles(self, budget: int, asked: bool | None) -> bool:
        """By default, only if a device here is like the cluster's, and the wait is short."""
        if asked is not None or jax.process_count() > 1:
            return asked is not False
        is_alike = (jax.default_backend() == "cpu") == (
            self.cluster.device_tflops <= _MOST_CPU_TFLOPS
        )
        is_short = len(self.step.probe.graph.ops) <= _MOST_OPS_COMPILED
        return is_alike and is_short and is_installed() and budget <= arena_of().obtainable()

    def _refusal(self, least: int, leanest: Candidate) -> BudgetError:
        advice = ["Use devices with more memory"]
        if leanest.stages == self.cluster.devices < len(self.layers):
            advice.append("more devices")
        if not self.cluster.host_gb_per_s:
            advice.append("offload, which needs host_gb_per_s")
        elif not self.options.offload_state:
            advice.append("offload_state")
        state = self._tables.state
        largest = self.layers.mains[int(state.argmax())]
        return BudgetError(
            f"this step needs at least {format_size(least)} ({least} bytes) on each of these "
            f"devices, as {leanest.stages:,} stage{'s' * (leanest.stages > 1)}, and they have "
            f"{format_size(self.options.budget)}.\nIts state holds {format_size(state.sum())}, "
            f"with {format_size(state.max())} at the {largest.describe()}. "
            f"{', or '.join(advice)}.",
            least,
        )
