"""What runs in Ray's processes."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from shoehorn.profiler import UnsupportedError, profile

from ..._data import open_data, shuffled_batches
from ..._layers import Tree
from ..._models import State
from ..._training import Checkpoint, MemoryOptions, Settings, plan_figures
from . import sharding


class Report(NamedTuple):
    loss: float
    peak_bytes: int | None
    """None where there is no pool."""


class Server:
    """Holds one shard of the state on its host.

    With momentum, even one update's delay can make a usual rate diverge. So an update is divided by
    one more than its gradient's age (Zhang et al., arXiv 1511.05950), and a worker is given the
    parameters as they will probably be when its gradient comes (Kosson et al., arXiv 2003.11666).
    """

    def __init__(self, settings: Settings) -> None:
        jax.config.update("jax_platforms", "cpu")
        self._solver = replace(settings.recipe, clip=0).make_optimiser(settings.steps)
        self._update = jax.jit(self._updated)

    def load(self, shard: State) -> None:
        """The workers clip, which leaves the solver's arrays as they are but nests them anew."""
        self._nesting = jax.tree.structure(shard.solver)
        own = jax.tree.structure(jax.eval_shape(self._solver.init, shard.parameters))
        self._state = shard._replace(solver=jax.tree.unflatten(own, jax.tree.leaves(shard.solver)))
        self._latest = jax.tree.map(np.zeros_like, shard.parameters)

    def read(self, updates_ahead: int) -> tuple[Tree, Tree]:
        now, latest = jax.device_get((self._state.parameters, self._latest))
        ahead = jax.tree.map(lambda array, update: array + updates_ahead * update, now, latest)
        return ahead, jax.device_get(self._state.statistics)

    def apply(self, pushed: tuple[Tree, Tree], age: int) -> None:
        self._state, self._latest = jax.block_until_ready(self._update(self._state, *pushed, age))

    def state(self) -> State:
        state = jax.device_get(self._state)
        return state._replace(
            solver=jax.tree.unflatten(self._nesting, jax.tree.leaves(state.solver))
        )

    def _updated(
        self, state: State, gradients: Tree, statistics: Tree, age: jax.Array
    ) -> tuple[State, Tree]:
        updates, solver_state = self._solver.update(gradients, state.solver, state.parameters)
        updates = optax.tree.scale(1 / (1 + age), updates)
        return State(
            optax.apply_updates(state.parameters, updates), statistics, solver_state
        ), updates


class Worker:
    def prepare(self, checkpoint: Checkpoint, memory: MemoryOptions) -> dict[str, Any] | ValueError:
        """Its plan's figures. An error is returned, to reach the user as it is."""
        try:
            return self._prepare(checkpoint, memory)
        except (ValueError, UnsupportedError) as error:
            return ValueError(str(error))

    def work(self, number: int, *shards: tuple[Tree, Tree]) -> tuple[Any, ...]:
        """On that batch. Returns a report, and the gradients and statistics for each server."""
        settings, steps = self._settings, range(number, number + 1)
        parameters, statistics = self._memory.place(sharding.join(shards, self._like))
        (batch,) = shuffled_batches(self._data, settings.recipe, steps, settings.seed)
        with profile(needs_pool=False) as recording:
            pushed, loss = self._step(parameters, statistics, *batch, np.uint32(number))
        report = Report(float(loss), recording.peak_bytes)
        return report, *sharding.cut(jax.tree.map(np.array, pushed), len(shards))

    def _prepare(self, checkpoint: Checkpoint, memory: MemoryOptions) -> dict[str, Any]:
        self._settings, self._model = checkpoint.settings, checkpoint.model()
        settings, batch_size = self._settings, self._settings.recipe.batch_size
        data = open_data(settings.data, settings.network, batch_size, settings.seed)
        if data.train.fingerprint() != settings.fingerprint:
            raise ValueError(f"A worker finds other data in {settings.data} than the master does.")
        self._data = (data.holding_out(settings.validation) if settings.validation else data).train
        state, *batch = self._model.abstract_arguments(batch_size)
        self._like = state.parameters, state.statistics
        arguments = *self._like, *batch, jax.ShapeDtypeStruct((), np.uint32)
        self._step, self._memory = memory.planned(
            self._gradients, *arguments, donate_argnums=(0, 1)
        )
        return plan_figures(self._step.plan(*arguments))

    def _gradients(
        self, parameters: Tree, statistics: Tree, images: Tree, labels: Tree, number: jax.Array
    ) -> tuple[tuple[Tree, Tree], jax.Array]:
        def own_key(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
            """Workers that pulled the same state would drop the same units."""
            return leaf.at[0].add(number) if path[-1].key == "key" else leaf

        (loss, statistics), gradients = jax.value_and_grad(self._model.loss, has_aux=True)(
            parameters, jax.tree.map_with_path(own_key, statistics), images, labels
        )
        if clip := self._settings.recipe.clip:
            gradients, _ = optax.clip_by_global_norm(clip).update(gradients, optax.EmptyState())
        return (gradients, statistics), loss
