"""Layers that are made of layers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .base import Built, Layer, Rng, Shape, Tree


class Chain:
    """Applies layers one after the other. An empty chain is the identity."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = layers

    def build(self, shape: Shape, rng: Rng) -> Built:
        parts = []
        for layer in self.layers:
            parts.append(layer.build(shape, rng))
            shape = parts[-1].shape
        return _combined(shape, parts)

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        updated: list[Tree] = []
        for layer, layer_parameters, running in zip(
            self.layers, parameters, statistics, strict=True
        ):
            with jax.named_scope(f"{type(layer).__name__}_{len(updated)}"):
                x, running = layer.apply(layer_parameters, running, x, training)
            updated.append(running)
        return x, updated


class TracedOnce:
    """Jits a repeated layer, so that it is traced once. Each use has arrays of its own."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._apply = layer, jax.jit(layer.apply, static_argnums=3)

    def build(self, shape: Shape, rng: Rng) -> Built:
        return self._layer.build(shape, rng)

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        return self._apply(parameters, statistics, x, training)


class _Parallel:
    """Applies several branches to the same input, and joins their outputs."""

    def __init__(self, *branches: Layer) -> None:
        self._branches = branches

    def build(self, shape: Shape, rng: Rng) -> Built:
        parts = [branch.build(shape, rng) for branch in self._branches]
        return _combined(self._joined_shape([part.shape for part in parts]), parts)

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        outputs, updated = [], []
        for branch, branch_parameters, running in zip(
            self._branches, parameters, statistics, strict=True
        ):
            y, running = branch.apply(branch_parameters, running, x, training)
            outputs.append(y)
            updated.append(running)
        return self._join(outputs), updated

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        raise NotImplementedError

    def _join(self, outputs: Sequence[jax.Array]) -> jax.Array:
        raise NotImplementedError


class Residual(_Parallel):
    """The sum of a body and a shortcut."""

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def _join(self, outputs: Sequence[jax.Array]) -> jax.Array:
        body, shortcut = outputs
        return shortcut + body


class Branches(_Parallel):
    """Concatenates the branches' outputs along the channels."""

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        return *shapes[0][:-1], sum(shape[-1] for shape in shapes)

    def _join(self, outputs: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(outputs, -1)


def _combined(shape: Shape, parts: Sequence[Built]) -> Built:
    return Built(shape, [part.parameters for part in parts], [part.statistics for part in parts])
