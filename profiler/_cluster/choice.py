"""Chooses a split by estimates, and lets the compiler have the last word on whether it fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from .._fit import BudgetError
from .._sizes import format_size
from ..pool._xla import arena_of, is_installed
from .cluster import Cluster
from .fitting import TooSmallError
from .layers import find_layers
from .pipeline import Pipeline
from .prices import Means
from .search import Candidate, Search, Wanted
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
    """Of the first, if it was compiled."""


class Chooser:
    def __init__(self, step: TrainingStep, cluster: Cluster, means: Means, wanted: Wanted) -> None:
        self.step, self.cluster, self.means, self.wanted = step, cluster, means, wanted
        self.layers = find_layers(step.probe)
        self._tables = tabulate(step, self.layers, cluster.hardware)
        # The statistics of a single example would leave nothing of it.
        self._least_examples = min(step.batch_size, 1 + step.has_batch_statistics)
        self.search = self.search_for(wanted)
        if not self.search.shapes:
            fixed = ", ".join(
                f"{count:,} {name}" for name, count in wanted._asdict().items() if count
            )
            raise ValueError(
                f"There is no split with {fixed} for a batch of {step.batch_size:,}, "
                f"{len(self.layers):,} layers and {cluster.devices:,} devices.\nReplicas times "
                "microbatches has to divide the batch, and each stage takes a layer and a device."
            )

    def search_for(self, wanted: Wanted) -> Search:
        return Search(
            self._tables, self.cluster, self.step.batch_size, self._least_examples, wanted
        )

    def choose(self, compiles: bool | None) -> Choice:
        means = allowed = self.means
        for _ in range(_MOST_TRIES):
            if not (ranked := self.search.best(allowed)):
                break
            try:
                return self._checked(ranked, means.budget, compiles)
            except TooSmallError as error:
                # The estimates were that much too low for this stage, and will be for its like.
                estimate = ranked[0].prices[error.stage].least
                allowed = replace(means, budget=int(estimate * means.budget / error.needed))

        least, leanest = self.search.leanest(means)
        if not self._compiles(max(least, means.budget), compiles):
            if least > means.budget:
                raise self._refusal(least, leanest)
            return Choice([leanest], None)
        try:
            return self._checked([leanest], means.budget, True)
        except TooSmallError as error:
            raise self._refusal(int(_HEADROOM * error.needed), leanest) from None

    def _checked(self, ranked: Sequence[Candidate], budget: int, compiles: bool | None) -> Choice:
        if not self._compiles(budget, compiles):
            return Choice(ranked, None)
        return Choice(ranked, Pipeline(self.step, ranked[0], self.cluster, self.means))

    def _compiles(self, budget: int, wish: bool | None) -> bool:
        """Unless told, if a device here could be one of the cluster's, and the wait is short."""
        if wish is not None or jax.process_count() > 1:
            return wish is not False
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
        elif not self.means.offload_state:
            advice.append("offload_state")
        state = self._tables.state
        largest = self.layers.mains[int(state.argmax())]
        return BudgetError(
            f"this step needs at least {format_size(least)} ({least} bytes) on each of these "
            f"devices, as {leanest.stages:,} stage{'s' * (leanest.stages > 1)}, and they have "
            f"{format_size(self.means.budget)}.\nIts state holds {format_size(state.sum())}, with "
            f"{format_size(state.max())} at the {largest.describe()}. "
            f"{', or '.join(advice)}.",
            least,
        )
