"""What a layer is."""

from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

Shape = tuple[int, ...]
"""Of one example."""
Tree = Any
Rng = np.random.Generator | None
"""Without one, only the shapes of the weights are made."""


class TooSmallError(ValueError):
    """A window is larger than what is left of the image."""


class Built(NamedTuple):
    shape: Shape
    parameters: Tree = None
    statistics: Tree = None


class Layer(Protocol):
    def build(self, shape: Shape, rng: Rng) -> Built: ...

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        """The output and the new running statistics."""
