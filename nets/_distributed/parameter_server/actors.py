"""The Ray actors: a parameter server, and a worker that computes gradients."""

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


class BatchResult(NamedTuple):
    loss: float
    peak_bytes: int | None
    """None where there is no pool."""


class Server:
    """Holds one shard of the state in host memory, and applies gradients to it.

    With momentum, even one update's delay can make a normal rate diverge. So an update is divided
    by one more than its gradient's staleness (Zhang et al., arXiv 1511.05950), and a worker is
    given the parameters as they will probably be when its gradient comes (Kosson et al., arXiv
    2003.11666).
    """

    def __init__(self, settings: Settings) -> None:
        jax.config.update("jax_platforms", "cpu")
        self._optimiser = replace(settings.recipe, clip=0).make_optimiser(settings.steps)
        self._update = jax.jit(self._updated)

    def load(self, shard: State) -> None:
        """Takes a shard of a checkpoint's state.

        The workers do the clipping, so this optimiser has none. Its state has the same arrays as
        the checkpoint's, in another tree structure.
        """
        self._saved_structure = jax.tree.structure(shard.solver)
        unclipped = jax.tree.structure(jax.eval_shape(self._optimiser.init, shard.parameters))
        self._state = shard._replace(
            solver=jax.tree.unflatten(unclipped, jax.tree.leaves(shard.solver))
        )
        self._last_update = jax.tree.map(np.zeros_like, shard.parameters)

    def read(self, updates_ahead: int) -> tuple[Tree, Tree]:
        """The parameters, extrapolated by repeating the last update, and the statistics."""
        now, last_update = jax.device_get((self._state.parameters, self._last_update))
        ahead = jax.tree.map(lambda array, update: array + updates_ahead * update, now, last_update)
        return ahead, jax.device_get(self._state.statistics)

    def apply(self, pushed: tuple[Tree, Tree], staleness: int) -> None:
        self._state, self._last_update = jax.block_until_ready(
            self._update(self._state, *pushed, staleness)
        )

    def state(self) -> State:
        """The shard, in the tree structure that `load` was given."""
        state = jax.device_get(self._state)
        return state._replace(
            solver=jax.tree.unflatten(self._saved_structure, jax.tree.leaves(state.solver))
        )

    def _updated(
        self, state: State, gradients: Tree, statistics: Tree, staleness: jax.Array
    ) -> tuple[State, Tree]:
        updates, optimiser_state = self._optimiser.update(gradients, state.solver, state.parameters)
        updates = optax.tree.scale(1 / (1 + staleness), updates)
        parameters = optax.apply_updates(state.parameters, updates)
        return State(parameters, statistics, optimiser_state), updates


class Worker:
    def prepare(self, checkpoint: Checkpoint, memory: MemoryOptions) -> dict[str, Any] | ValueError:
        """Opens the data, plans the step, and returns the plan's totals.

        An error is returned and not raised, so that it reaches the user without Ray's wrapping.
        """
        try:
            return self._prepare(checkpoint, memory)
        except (ValueError, UnsupportedError) as error:
            return ValueError(str(error))

    def work(self, batch_number: int, *shards: tuple[Tree, Tree]) -> tuple[Any, ...]:
        """Computes one batch's gradients, from the servers' shards of the parameters.

        Returns a `BatchResult`, and then for each server its shard of the gradients and statistics.
        """
        settings, steps = self._settings, range(batch_number, batch_number + 1)
        parameters, statistics = self._memory.place(sharding.unshard(shards, self._abstract_arrays))
        (batch,) = shuffled_batches(self._data, settings.recipe, steps, settings.seed)
        with profile(needs_pool=False) as recording:
            pushed, loss = self._step(parameters, statistics, *batch, np.uint32(batch_number))
        result = BatchResult(float(loss), recording.peak_bytes)
        return result, *sharding.shard(jax.tree.map(np.array, pushed), len(shards))

    def _prepare(self, checkpoint: Checkpoint, memory: MemoryOptions) -> dict[str, Any]:
        self._settings, self._model = checkpoint.settings, checkpoint.model()
        settings, batch_size = self._settings, self._settings.recipe.batch_size
        data = open_data(settings.data, settings.network, batch_size, settings.seed)
        if data.train.fingerprint() != settings.fingerprint:
            raise ValueError(f"A worker finds other data in {settings.data} than the master does.")
        self._data = (data.holding_out(settings.validation) if settings.validation else data).train
        state, *batch = self._model.abstract_arguments(batch_size)
        self._abstract_arrays = state.parameters, state.statistics
        arguments = *self._abstract_arrays, *batch, jax.ShapeDtypeStruct((), np.uint32)
        self._step, self._memory = memory.planned(
            self._gradients, *arguments, donate_argnums=(0, 1)
        )
        return plan_figures(self._step.plan(*arguments))

    def _gradients(
        self,
        parameters: Tree,
        statistics: Tree,
        images: Tree,
        labels: Tree,
        batch_number: jax.Array,
    ) -> tuple[tuple[Tree, Tree], jax.Array]:
        def vary_dropout_key(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
            """Workers that pulled the same state would drop the same units."""
            return leaf.at[0].add(batch_number) if path[-1].key == "key" else leaf

        (loss, statistics), gradients = jax.value_and_grad(self._model.loss, has_aux=True)(
            parameters, jax.tree.map_with_path(vary_dropout_key, statistics), images, labels
        )
        if clip := self._settings.recipe.clip:
            gradients, _ = optax.clip_by_global_norm(clip).update(gradients, optax.EmptyState())
        return (gradients, statistics), loss
