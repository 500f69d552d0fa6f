"""The `Layer` protocol: a layer builds its own arrays, and is applied to them as a function."""

from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

Shape = tuple[int, ...]
"""The shape of one example, without the batch axis."""
Tree = Any
Rng = np.random.Generator | None
"""With None, a layer builds placeholders that have its weights' shapes and take no memory."""


class TooSmallError(ValueError):
    """A convolution's or a pooling's window is larger than its input."""


class Built(NamedTuple):
    """A layer's output shape, its initial parameters and its initial running statistics."""

    shape: Shape
    parameters: Tree = None
    statistics: Tree = None


class Layer(Protocol):
    def build(self, shape: Shape, rng: Rng) -> Built:
        """Makes the layer's arrays, for inputs of this shape."""

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        """Returns the output and the new running statistics."""
