"""Plans a network's step for the input that it was published with, without any data."""

from dataclasses import replace
from typing import Any

from .._models import NETWORKS, Model
from .._training import MemoryOptions


def plan_network(name: str, recipe: dict[str, Any], memory: MemoryOptions) -> list[Any]:
    """The plan of a network's step for the budget, or without one the whole curve."""
    step = memory.fit(Model.train_step, static_argnums=0, donate_argnums=1)
    model, batch_size = published_model(name, recipe)
    arguments = model, *model.abstract_arguments(batch_size)
    return [step.plan(*arguments)] if memory.budget else step.curve(*arguments)


def published_model(
    name: str, recipe: dict[str, Any], *, scan_blocks: bool = True
) -> tuple[Model, int]:
    """The model for the input that the network was published with, and its batch size."""
    network = replace(NETWORKS[name], recipe=NETWORKS[name].recipe.with_options(recipe))
    model = Model(network, network.image_shape, network.classes, scan_blocks=scan_blocks)
    return model, network.recipe.batch_size
