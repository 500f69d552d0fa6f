"""A network built for one kind of image, with its training step and its prediction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from shoehorn.convert import DataError

from ._layers import TooSmallError, Tree
from ._networks import Network


class State(NamedTuple):
    parameters: Tree
    statistics: Tree
    solver: Tree


class Model:
    def __init__(
        self,
        network: Network,
        image_shape: tuple[int, int, int],
        classes: int,
        *,
        mean: NDArray[np.float32] | None = None,
        seed: int = 0,
    ) -> None:
        self._network = network
        self._image_shape, self._mean = image_shape, mean
        self._layers = self._network.layers(classes)
        channels, height, width = image_shape
        try:
            self._built = self._layers.build((height, width, channels), np.random.default_rng(seed))
        except TooSmallError:
            raise DataError(
                f"Images of {height}x{width} are too small for this network's layers.\n"
                "Use larger images, or a ResNet."
            ) from None

    def initial_state(self) -> State:
        parameters, statistics = jax.tree.map(jnp.array, self._built[1:])
        return State(parameters, statistics, self._network.solver.init(parameters))

    def abstract_arguments(self, batch_size: int) -> tuple[State, Tree, Tree]:
        """Of `train_step`."""
        return (
            jax.eval_shape(self.initial_state),
            jax.ShapeDtypeStruct((batch_size, *self._image_shape), np.uint8),
            jax.ShapeDtypeStruct((batch_size,), np.int32),
        )

    def train_step(self, state: State, images: Tree, labels: Tree) -> tuple[State, jax.Array]:
        def loss_of(parameters: Tree) -> tuple[jax.Array, Tree]:
            inputs = self._inputs(images)
            logits, statistics = self._layers.apply(parameters, state.statistics, inputs, True)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(), statistics

        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.parameters)
        updates, solver = self._network.solver.update(gradients, state.solver, state.parameters)
        return State(optax.apply_updates(state.parameters, updates), statistics, solver), loss

    def predict(self, parameters: Tree, statistics: Tree, images: Tree) -> jax.Array:
        return self._layers.apply(parameters, statistics, self._inputs(images), False)[0].argmax(-1)

    def _inputs(self, images: jax.Array) -> jax.Array:
        """Images travel as bytes, and become floats inside the step."""
        pixels = images.astype(np.float32)
        if self._mean is not None:
            pixels -= self._mean[None]
        return (pixels * self._network.pixel_scale).transpose(0, 2, 3, 1)
