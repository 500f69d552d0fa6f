"""The networks by name, each with its recipe and the input that it was published with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax

from .._layers import Built, Layer, Rng, TooSmallError
from . import architectures
from .inception import inception_v4
from .recipe import Recipe

ImageShape = tuple[int, int, int]
"""Channels, height and width."""


@dataclass(frozen=True)
class Network:
    layers: Callable[[int], Layer]
    """Makes the layers, given the number of classes."""
    recipe: Recipe
    image_shape: ImageShape = (3, 224, 224)
    """This and `classes` are as published. They are used where no data set gives its own."""
    classes: int = 1000
    pixel_scale: float = 1 / 64
    """Applied after the mean is subtracted. Photographs then have a deviation of about 1."""

    def build(self, image_shape: ImageShape, classes: int, rng: Rng = None) -> Built:
        channels, height, width = image_shape
        return self.layers(classes).build((height, width, channels), rng)

    def accepts(self, image_shape: ImageShape) -> bool:
        """Whether images of this shape are large enough for the network's strides and pooling."""
        try:
            self.build(image_shape, self.classes)
        except TooSmallError:
            return False
        return True

    def parameter_count(self) -> int:
        built = self.build(self.image_shape, self.classes)
        return sum(leaf.size for leaf in jax.tree.leaves(built.parameters))


_CIFAR = (3, 32, 32), 10
_WITHOUT_BATCH_NORM = Recipe(batch_size=64, rate=0.01, schedule="step", weight_decay=5e-4)
_WITH_BATCH_NORM = Recipe(batch_size=64, rate=0.025, schedule="step", weight_decay=1e-4)
_LENET_RATES = {200: 0.05, 600: 0.028, 800: 0.006, 1000: 0.001}

NETWORKS = {
    "alexnet": Network(
        architectures.alexnet, replace(_WITHOUT_BATCH_NORM, batch_size=256), (3, 227, 227)
    ),
    "cifar10": Network(architectures.cifar10, Recipe(batch_size=256, rate=0.01), *_CIFAR),
    "densenet121": Network(partial(architectures.densenet, (6, 12, 24, 16)), _WITH_BATCH_NORM),
    "inception_v4": Network(inception_v4, replace(_WITH_BATCH_NORM, batch_size=32), (3, 299, 299)),
    "lenet": Network(
        architectures.lenet,
        Recipe(
            batch_size=54,
            solver="nesterov",
            rate=0.06,
            schedule=",".join(f"{step}:{rate / 0.06:.6f}" for step, rate in _LENET_RATES.items()),
            weight_decay=5e-4,
            # At these rates, one seed in six diverges without it.
            clip=5,
        ),
        image_shape=(1, 28, 28),
        classes=10,
        pixel_scale=1 / 255,
    ),
    "resnet20": Network(
        partial(architectures.small_resnet, 3),
        Recipe(batch_size=128, rate=0.1, schedule="32000:0.1,48000:0.01", weight_decay=1e-4),
        *_CIFAR,
    ),
    "resnet32": Network(
        partial(architectures.small_resnet, 5),
        Recipe(
            batch_size=512,
            solver="nesterov",
            rate=0.8,
            schedule="linear",
            warmup=0.15,
            weight_decay=5e-4,
            crop=4,
            flip=True,
        ),
        *_CIFAR,
    ),
    "resnet50": Network(
        partial(architectures.bottleneck_resnet, (3, 4, 6, 3)),
        Recipe(batch_size=128, rate=0.05, schedule="300000:0.1,600000:0.01", weight_decay=1e-4),
    ),
    "resnet101": Network(partial(architectures.bottleneck_resnet, (3, 4, 23, 3)), _WITH_BATCH_NORM),
    "resnet152": Network(partial(architectures.bottleneck_resnet, (3, 8, 36, 3)), _WITH_BATCH_NORM),
    "resnet2498": Network(
        partial(architectures.bottleneck_resnet, (6, 32, 788, 6)),
        Recipe(batch_size=16, rate=0.001, weight_decay=1e-4),
    ),
    "vgg16": Network(
        partial(architectures.vgg, (2, 2, 3, 3, 3)), replace(_WITHOUT_BATCH_NORM, warmup=0.05)
    ),
    "vgg19": Network(
        partial(architectures.vgg, (2, 2, 4, 4, 4)), replace(_WITHOUT_BATCH_NORM, warmup=0.05)
    ),
}
