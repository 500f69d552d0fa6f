"""Plans a network's step for the input that it was published with, without any data."""

from dataclasses import replace
from typing import Any

from .._models import NETWORKS, Model
from .._training import MemoryOptions


def plan_network(name: str, recipe: dict[str, Any], memory: MemoryOptions) -> list[Any]:
    """The plan of a network's step for the budget, or without one the whole curve."""
    step = memory.fit(Model.train_step, static_argnums=0, donate_argnums=1)
    model, batch_size = as_published(name, recipe)
    arguments = model, *model.abstract_arguments(batch_size)
    return [step.plan(*arguments)] if memory.budget else step.curve(*arguments)


def as_published(name: str, recipe: dict[str, Any], *, in_loops: bool = True) -> tuple[Model, int]:
    """For the network's own input, with the size of its batch."""
    network = replace(NETWORKS[name], recipe=NETWORKS[name].recipe.changed(recipe))
    return Model(
        network, network.image_shape, network.classes, in_loops=in_loops
    ), network.recipe.batch_size
