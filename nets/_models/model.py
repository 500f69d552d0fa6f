"""A network built for one kind of image, with its training step and its prediction."""

from bisect import bisect_left

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from shoehorn.convert import DataError

from .._layers import Built, Rng, TooSmallError, Tree, with_scans
from .networks import NETWORKS, ImageShape, Network
from .state import State, abstract_state, gradient_step, initial_state

_ENDLESS = 2**31 - 1
_MOST_PARAMETERS = 2**31


class Model:
    def __init__(
        self,
        network: Network,
        image_shape: ImageShape,
        classes: int,
        *,
        mean: NDArray[np.float32] | None = None,
        seed: int = 0,
        steps: int = _ENDLESS,
        scan_blocks: bool = True,
    ) -> None:
        """`scan_blocks` runs a very deep network's repeated blocks in scans.

        A pipeline turns it off, since it may put each block on another device.
        """
        layers = network.layers(classes)
        self._network, self._layers = network, with_scans(layers) if scan_blocks else layers
        self._image_shape, self._mean, self._seed = image_shape, mean, seed
        self._optimiser = network.recipe.make_optimiser(steps)
        try:
            built = self._build(None)
        except TooSmallError:
            raise _too_small_error(network, image_shape) from None
        count = sum(leaf.size for leaf in jax.tree.leaves(built.parameters))
        if count > _MOST_PARAMETERS:
            raise DataError(
                f"Images of {_size_text(image_shape)} would give this network's dense layers "
                f"{count:,} parameters, and the limit is {_MOST_PARAMETERS:,}.\nConvert them at "
                f"about {_size_text(network.image_shape)}, or use a ResNet."
            )
        self.abstract_state = abstract_state(self._optimiser, built.parameters, built.statistics)

    def initial_state(self) -> State:
        rng = np.random.default_rng(self._seed)
        _, parameters, statistics = self._build(rng)
        return initial_state(self._optimiser, parameters, statistics)

    def _build(self, rng: Rng) -> Built:
        channels, height, width = self._image_shape
        return self._layers.build((height, width, channels), rng)

    def abstract_arguments(self, batch_size: int) -> tuple[State, Tree, Tree]:
        """The shapes and dtypes of `train_step`'s arguments."""
        return (
            self.abstract_state,
            jax.ShapeDtypeStruct((batch_size, *self._image_shape), np.uint8),
            jax.ShapeDtypeStruct((batch_size,), np.int32),
        )

    def train_step(self, state: State, images: Tree, labels: Tree) -> tuple[State, jax.Array]:
        def loss_of(parameters: Tree) -> tuple[jax.Array, Tree]:
            return self.loss(parameters, state.statistics, images, labels)

        return gradient_step(self._optimiser, state, loss_of)

    def loss(
        self, parameters: Tree, statistics: Tree, images: Tree, labels: Tree
    ) -> tuple[jax.Array, Tree]:
        """The mean cross-entropy of a batch, and the new running statistics."""
        logits, statistics = self._logits(parameters, statistics, images, True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    def probabilities(self, parameters: Tree, statistics: Tree, images: Tree) -> jax.Array:
        return jax.nn.softmax(self._logits(parameters, statistics, images, False)[0])

    def _logits(
        self, parameters: Tree, statistics: Tree, images: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        """Images travel as bytes, and become floats inside the step."""
        pixels = images.astype(np.float32)
        if self._mean is not None:
            pixels -= self._mean[None]
        pixels = (pixels * self._network.pixel_scale).astype(self._network.recipe.dtype)
        logits, statistics = self._layers.apply(
            parameters, statistics, pixels.transpose(0, 2, 3, 1), training
        )
        return logits.astype(np.float32), statistics


def _too_small_error(network: Network, shape: ImageShape) -> DataError:
    published = network.image_shape
    sides = range(max(published))
    least = bisect_left(sides, True, lo=1, key=lambda side: network.accepts((1, side, side)))
    others = [name for name, other in NETWORKS.items() if other.accepts(shape)]
    return DataError(
        f"Images of {_size_text(shape)} are too small for this network, which was made for "
        f"{_size_text(published)}: its strides and pooling leave nothing of sides under {least}.\n"
        f"Convert them at a larger size, or use one of {', '.join(others)}."
    )


def _size_text(shape: ImageShape) -> str:
    return f"{shape[1]}x{shape[2]}"
