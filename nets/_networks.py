"""The networks by name, each with the solver and the input that it was published with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from ._layers import (
    BatchNorm,
    Chain,
    Conv,
    Dense,
    GlobalAverage,
    Layer,
    Pool,
    Relu,
    Residual,
    Subsample,
    TracedOnce,
    Tree,
    gaussian,
    xavier,
)


@dataclass(frozen=True, kw_only=True)
class Network:
    layers: Callable[[int], Layer]
    """From the number of classes."""
    solver: optax.GradientTransformation
    batch_size: int
    image_shape: tuple[int, int, int]
    """Channels, height and width. With `classes`, it serves where no data set gives them."""
    classes: int = 10
    pixel_scale: float = 1 / 64
    """Applied after the mean is subtracted. Photographs then have a deviation of about 1."""


def _cifar10(classes: int) -> Layer:
    weights = gaussian(0.02)
    conv, norm = Conv(64, 5, deviation=weights), BatchNorm(per_activation=True)
    return Chain(
        *(conv, Relu(), Pool("max", 3, 2), norm),
        *(conv, Relu(), Pool("average", 3, 2), norm),
        *(Dense(384, weights), Relu(), Dense(192, weights), Relu(), Dense(classes, weights)),
    )


def _lenet(classes: int) -> Layer:
    return Chain(
        *(Conv(20, 5, padding="VALID", deviation=xavier), Pool("max", 2, 2)),
        *(Conv(50, 5, padding="VALID", deviation=xavier), Pool("max", 2, 2)),
        *(Dense(500, xavier), Relu(), Dense(classes, xavier)),
    )


def _normalised(channels: int, size: int, stride: int = 1) -> Layer:
    return Chain(Conv(channels, size, stride, bias=False), BatchNorm())


def _resnet20(classes: int) -> Layer:
    """He et al., arXiv 1512.03385, with the shortcuts that have no weights."""
    layers = [Chain(_normalised(16, 3), Relu())]
    for stage, channels in enumerate((16, 32, 64)):
        for block in range(3):
            stride = 2 if stage and not block else 1
            body = Chain(_normalised(channels, 3, stride), Relu(), _normalised(channels, 3))
            shortcut = Subsample(channels, stride) if stride > 1 else Chain()
            layers.append(Chain(Residual(body, shortcut), Relu()))
    return Chain(*layers, GlobalAverage(), Dense(classes, gaussian(0.01)))


def _bottleneck(width: int, stride: int, projects: bool) -> Layer:
    body = Chain(
        *(_normalised(width, 1), Relu(), _normalised(width, 3, stride), Relu()),
        _normalised(4 * width, 1),
    )
    return Chain(Residual(body, _normalised(4 * width, 1, stride) if projects else Chain()), Relu())


def _bottleneck_resnet(depths: tuple[int, ...], classes: int) -> Layer:
    """The same paper, with each stride in the 3x3 convolution."""
    layers: list[Layer] = [Chain(_normalised(64, 7, 2), Relu(), Pool("max", 3, 2, "SAME"))]
    for stage, blocks in enumerate(depths):
        width = 64 << stage
        layers.append(_bottleneck(width, 2 if stage else 1, True))
        layers += [TracedOnce(_bottleneck(width, 1, False))] * (blocks - 1)
    return Chain(*layers, GlobalAverage(), Dense(classes, gaussian(0.01)))


def _momentum(
    rates: Mapping[int, float], *, l2: float = 0, nesterov: bool = False
) -> optax.GradientTransformation:
    """Each rate holds from the step that is its key. The L2 penalty is on the weights alone."""

    def is_weight(parameters: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "weight", parameters)

    constants = [optax.constant_schedule(rate) for rate in rates.values()]
    schedule = optax.join_schedules(constants, list(rates)[1:])
    sgd = optax.sgd(lambda step: jnp.float32(schedule(step)), momentum=0.9, nesterov=nesterov)
    return optax.chain(optax.add_decayed_weights(l2, is_weight), sgd) if l2 else sgd


NETWORKS = {
    "cifar10": Network(
        layers=_cifar10, solver=_momentum({0: 0.01}), batch_size=256, image_shape=(3, 32, 32)
    ),
    "lenet": Network(
        layers=_lenet,
        solver=_momentum(
            {0: 0.06, 200: 0.05, 600: 0.028, 800: 0.006, 1000: 0.001}, l2=5e-4, nesterov=True
        ),
        batch_size=54,
        image_shape=(1, 28, 28),
        pixel_scale=1 / 255,
    ),
    "resnet20": Network(
        layers=_resnet20,
        solver=_momentum({0: 0.1, 32_000: 0.01, 48_000: 0.001}, l2=1e-4),
        batch_size=128,
        image_shape=(3, 32, 32),
    ),
    "resnet50": Network(
        layers=partial(_bottleneck_resnet, (3, 4, 6, 3)),
        solver=_momentum({0: 0.05, 300_000: 0.005, 600_000: 0.0005}, l2=1e-4),
        batch_size=128,
        image_shape=(3, 224, 224),
        classes=1000,
    ),
    "resnet2498": Network(
        layers=partial(_bottleneck_resnet, (6, 32, 788, 6)),
        solver=_momentum({0: 0.001}, l2=1e-4),
        batch_size=16,
        image_shape=(3, 224, 224),
        classes=1000,
    ),
}
