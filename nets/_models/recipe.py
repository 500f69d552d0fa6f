"""How a network is trained: the optimiser, the learning rate's schedule, and the augmentation."""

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
# Adaptive optimisers rescale the gradient, so a rate that was tuned for SGD doesn't suit them.
_ADAPTIVE_DEFAULTS: Mapping[str, Mapping[str, float]] = {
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
_STEP_AND_FACTOR = re.compile(r"\s*(\d{1,9})\s*:\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d\d?)?)\s*", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size: int
    solver: str = "momentum"
    """A key of `OPTIMISERS`. The name is that of `--solver`, which checkpoints store."""
    rate: float
    schedule: str = "constant"
    """The name of a curve, or `STEP:FACTOR,...`."""
    warmup: float = 0
    """The share of the steps during which the rate rises from 0."""
    weight_decay: float = 0
    clip: float = 0
    """The limit on the gradients' global norm, or 0 for none."""
    crop: int = 0
    """The most pixels that a random crop shifts an image by."""
    flip: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.schedule not in _CURVES:
            _parse_schedule(self.schedule)

    def with_options(self, given: Mapping[str, Any]) -> "Recipe":
        """Overrides the given fields. An adaptive optimiser brings its own default rate."""
        defaults = _ADAPTIVE_DEFAULTS.get(given.get("solver", ""), {})
        return replace(self, **{**defaults, **given})

    def rates(self, steps: int) -> Callable[[Any], jax.Array]:
        """The schedule of a run of `steps` steps: the learning rate by a step's number, from 0."""
        warmup_steps = min(round(self.warmup * steps), steps - 1)

        def rate_at(step: Any) -> jax.Array:
            if self.schedule in _CURVES:
                done = jnp.clip((step - warmup_steps) / (steps - warmup_steps), 0, 1)
                factor = _CURVES[self.schedule](done)
            else:
                factor = 1.0
                for start, later_factor in _parse_schedule(self.schedule):
                    factor = jnp.where(step < start, factor, later_factor)
            if warmup_steps:
                factor *= jnp.minimum((step + 1) / warmup_steps, 1)
            return jnp.float32(self.rate * factor)

        return rate_at

    def make_optimiser(self, steps: int) -> optax.GradientTransformation:
        make = partial(OPTIMISERS[self.solver], self.rates(steps))
        parts = [optax.clip_by_global_norm(self.clip)] if self.clip else []
        if self.solver == "adamw":
            return optax.chain(*parts, make(weight_decay=self.weight_decay, mask=_decay_mask))
        if self.weight_decay:
            parts.append(optax.add_decayed_weights(self.weight_decay, _decay_mask))
        return optax.chain(*parts, make())


def _decay_mask(parameters: Tree) -> Tree:
    """Weights decay, and biases and normalisations' scales don't."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "weight", parameters)


def _parse_schedule(schedule: str) -> list[tuple[int, float]]:
    """The pairs of `STEP:FACTOR,...`, whose steps must rise."""
    matches = [_STEP_AND_FACTOR.fullmatch(part) for part in schedule.split(",")]
    drops = [(int(match[1]), float(match[2])) for match in matches if match]
    steps = [step for step, _ in drops]
    if not all(matches) or steps != sorted(set(steps)):
        raise ValueError(
            f"{schedule!r} is not a schedule.\nGive one of {', '.join(_CURVES)}, or rising steps "
            "with the rate's factor from each on, such as 32000:0.1,48000:0.01."
        )
    return drops
