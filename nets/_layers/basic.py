"""Layers in plain JAX, on batches in NHWC order.

A layer is a frozen description. Its arrays are made in NumPy, so that a step can be planned before
anything is on the device. They stay in float32, and a layer computes in the type of its input.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .base import Built, Rng, Shape, TooSmallError, Tree
from .initialisers import Deviation, he, random_weights

Padding = Literal["SAME", "VALID", "CENTRED"]
"""`CENTRED` pads half a window on both sides, as Caffe and PyTorch do. A strided `SAME` may not."""

_STATISTICS_MOMENTUM = 0.9
_EPSILON = 1e-5


@dataclass(frozen=True)
class Conv:
    channels: int
    size: int | tuple[int, int]
    stride: int = 1
    padding: Padding = "SAME"
    bias: bool = True
    deviation: Deviation = he

    def build(self, shape: Shape, rng: Rng) -> Built:
        window = (self.size, self.size) if isinstance(self.size, int) else self.size
        sides = _output_sides(shape, window, self.stride, self.padding)
        kernel = (*window, shape[-1], self.channels)
        parameters = {"weight": random_weights(kernel, self.deviation, rng)}
        if self.bias:
            parameters["bias"] = np.zeros(self.channels, np.float32)
        return Built((*sides, self.channels), parameters)

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        weight = parameters["weight"].astype(x.dtype)
        padding = _lax_padding(self.padding, weight.shape[:2])
        y = lax.conv_general_dilated(x, weight, strides, padding, dimension_numbers=layout)
        return (y + _broadcast_to_batch(parameters["bias"], y) if self.bias else y), None


@dataclass(frozen=True)
class Dense:
    """A fully connected layer. It flattens its input."""

    width: int
    deviation: Deviation = he

    def build(self, shape: Shape, rng: Rng) -> Built:
        weight = random_weights((math.prod(shape), self.width), self.deviation, rng)
        return Built((self.width,), {"weight": weight, "bias": np.zeros(self.width, np.float32)})

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        y = x.reshape(len(x), -1) @ parameters["weight"].astype(x.dtype)
        return y + _broadcast_to_batch(parameters["bias"], y), None


@dataclass(frozen=True)
class BatchNorm:
    per_activation: bool = False
    """Statistics for each position and channel, in place of each channel."""

    def build(self, shape: Shape, rng: Rng) -> Built:
        per_feature = shape if self.per_activation else shape[-1:]
        return Built(
            shape,
            {"scale": np.ones(per_feature, np.float32), "bias": np.zeros(per_feature, np.float32)},
            {
                "mean": np.zeros(per_feature, np.float32),
                "variance": np.ones(per_feature, np.float32),
            },
        )

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        mean, variance = statistics["mean"], statistics["variance"]
        dtype, x = x.dtype, x.astype(np.float32)
        if training:
            axes = tuple(range(x.ndim - mean.ndim))
            # Both moments come from one pass over the input.
            mean = x.mean(axes)
            variance = jnp.maximum(jnp.square(x).mean(axes) - jnp.square(mean), 0)
            statistics = jax.tree.map(
                lambda old, new: _STATISTICS_MOMENTUM * old + (1 - _STATISTICS_MOMENTUM) * new,
                statistics,
                {"mean": mean, "variance": variance},
            )
        factor = parameters["scale"] * lax.rsqrt(variance + _EPSILON)
        y = (x - _broadcast_to_batch(mean, x)) * _broadcast_to_batch(factor, x)
        y += _broadcast_to_batch(parameters["bias"], x)
        return y.astype(dtype), statistics


@dataclass(frozen=True)
class Dropout:
    """Inverted dropout. Its random key is a running statistic, so that a checkpoint holds it."""

    rate: float

    def build(self, shape: Shape, rng: Rng) -> Built:
        key = rng.integers(0, 2**32, 2, np.uint32) if rng else np.zeros(2, np.uint32)
        return Built(shape, statistics={"key": key})

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        if not training:
            return x, statistics
        now, later = jax.random.split(
            jax.random.wrap_key_data(statistics["key"], impl="threefry2x32")
        )
        kept = jax.random.bernoulli(now, 1 - self.rate, x.shape)
        return jnp.where(kept, x / (1 - self.rate), 0), {"key": jax.random.key_data(later)}


class _Stateless:
    """A layer without parameters or statistics."""

    def build(self, shape: Shape, rng: Rng) -> Built:
        return Built(_output_shape(self, shape))

    def apply(
        self, parameters: Tree, statistics: Tree, x: jax.Array, training: bool
    ) -> tuple[jax.Array, Tree]:
        return self(x), None

    def __call__(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Relu(_Stateless):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)


@dataclass(frozen=True)
class LocalResponseNorm(_Stateless):
    """Local response normalisation, in Caffe's form: `x / (1 + alpha * mean(x ** 2)) ** beta`."""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    within_channel: bool = False
    """Takes the mean over a square in each channel, in place of over neighbouring channels."""

    def __call__(self, x: jax.Array) -> jax.Array:
        x32 = x.astype(np.float32)
        window = (1, self.size, self.size, 1) if self.within_channel else (1, 1, 1, self.size)
        sums = lax.reduce_window(x32 * x32, 0.0, lax.add, window, (1,) * 4, "SAME")
        return (x32 * (1 + self.alpha / math.prod(window) * sums) ** -self.beta).astype(x.dtype)


@dataclass(frozen=True)
class Pool(_Stateless):
    kind: Literal["max", "average"]
    size: int
    stride: int
    padding: Padding = "VALID"

    def __call__(self, x: jax.Array) -> jax.Array:
        _output_sides(x.shape[1:], (self.size, self.size), self.stride, self.padding)
        sides = 1, self.size, self.size, 1
        window = sides, (1, self.stride, self.stride, 1), _lax_padding(self.padding, sides)
        if self.kind == "max":
            return lax.reduce_window(x, -np.inf, lax.max, *window)
        sums = lax.reduce_window(x, 0.0, lax.add, *window)
        if self.padding == "VALID":
            return sums / self.size**2
        # The average is over the real pixels only, so count those in each window.
        ones = jnp.ones((1, *x.shape[1:3], 1), x.dtype)
        return sums / lax.reduce_window(ones, 0.0, lax.add, *window)


@dataclass(frozen=True)
class GlobalAverage(_Stateless):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x.mean((1, 2))


@dataclass(frozen=True)
class Subsample(_Stateless):
    """A shortcut without weights: every `stride`th pixel, with zeros for the new channels."""

    channels: int
    stride: int

    def __call__(self, x: jax.Array) -> jax.Array:
        x = lax.slice(x, (0, 0, 0, 0), x.shape, (1, self.stride, self.stride, 1))
        return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, self.channels - x.shape[-1])))


def _broadcast_to_batch(array: jax.Array, batch: jax.Array) -> jax.Array:
    """Gives the array the batch's dtype and rank, so that JAX has nothing to promote."""
    return lax.broadcast_to_rank(array.astype(batch.dtype), batch.ndim)


@cache
def _output_shape(layer: _Stateless, shape: Shape) -> Shape:
    return jax.eval_shape(layer, jax.ShapeDtypeStruct((1, *shape), np.float32)).shape[1:]


def _lax_padding(padding: Padding, window: Shape) -> str | list[tuple[int, int]]:
    return [((size - 1) // 2, size // 2) for size in window] if padding == "CENTRED" else padding


def _output_sides(shape: Shape, window: Shape, stride: int, padding: Padding) -> list[int]:
    """The height and width after a sliding window."""
    sides = [
        (side - (size if padding == "VALID" else 1)) // stride + 1
        for side, size in zip(shape[:2], window, strict=True)
    ]
    if min(sides) < 1:
        raise TooSmallError
    return sides
