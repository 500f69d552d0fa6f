"""How a network is trained: the solver, its rate over time, and what is done to the images."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .._layers import Tree

OPTIMISERS: Mapping[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": partial(optax.sgd, momentum=0.9),
    "nesterov": partial(optax.sgd, momentum=0.9, nesterov=True),
    "adagrad": optax.adagrad,
    "rmsprop": optax.rmsprop,
    "adamw": optax.adamw,
}
# These scale the gradient themselves, so a network's own rate means nothing to them.
_USUAL: Mapping[str, Mapping[str, float]] = {
    "adagrad": {"rate": 0.01},
    "rmsprop": {"rate": 0.001},
    "adamw": {"rate": 0.001, "weight_decay": 0.01},
}
# The rate's factor, from the share of the steps after the warm-up that are done.
_CURVES: Mapping[str, Callable[[Any], Any]] = {
    "constant": lambda done: 1.0,
    "step": lambda done: jnp.select([done < 0.5, done < 0.75], [1.0, 0.1], 0.01),
    "linear": lambda done: 1 - done,
    "cosine": lambda done: jnp.square(jnp.cos(math.pi / 2 * done)),
}
_DROP = re.compile(r"\s*(\d{1,9})\s*:\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d\d?)?)\s*", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size: int
    solver: str = "momentum"
    rate: float
    schedule: str = "constant"
    """The name of a curve, or `STEP:FACTOR,...`."""
    warmup: float = 0
    """A share of the steps."""
    weight_decay: float = 0
    clip: float = 0
    """The most that the norm of all the gradients may be, or 0."""
    crop: int = 0
    flip: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.schedule not in _CURVES:
            _drops(self.schedule)

    def changed(self, given: Mapping[str, Any]) -> "Recipe":
        return replace(self, **{**_USUAL.get(given.get("solver", ""), {}), **given})

    def rates(self, steps: int) -> Callable[[Any], jax.Array]:
        """Gives the rate of each step in a run of so many, which count from 0."""
        rising = min(round(self.warmup * steps), steps - 1)

        def rate_at(step: Any) -> jax.Array:
            if self.schedule in _CURVES:
                factor = _CURVES[self.schedule](jnp.clip((step - rising) / (steps - rising), 0, 1))
            else:
                factor = 1.0
                for start, dropped in _drops(self.schedule):
                    factor = jnp.where(step < start, factor, dropped)
            if rising:
                factor *= jnp.minimum((step + 1) / rising, 1)
            return jnp.float32(self.rate * factor)

        return rate_at

    def make_optimiser(self, steps: int) -> optax.GradientTransformation:
        make = partial(OPTIMISERS[self.solver], self.rates(steps))
        parts = [optax.clip_by_global_norm(self.clip)] if self.clip else []
        if self.solver == "adamw":
            return optax.chain(*parts, make(weight_decay=self.weight_decay, mask=_are_weights))
        if self.weight_decay:
            parts.append(optax.add_decayed_weights(self.weight_decay, _are_weights))
        return optax.chain(*parts, make())


def _are_weights(parameters: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "weight", parameters)


def _drops(schedule: str) -> list[tuple[int, float]]:
    found = [_DROP.fullmatch(part) for part in schedule.split(",")]
    drops = [(int(match[1]), float(match[2])) for match in found if match]
    if len(drops) < len(found) or list(dict(drops)) != sorted(step for step, _ in drops):
        raise ValueError(
            f"{schedule!r} is not a schedule.\nGive one of {', '.join(_CURVES)}, or rising steps "
            "with the rate's factor from each on, such as 32000:0.1,48000:0.01."
        )
    return drops
