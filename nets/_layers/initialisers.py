"""The distributions that weights start from."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .base import Rng, Shape

Deviation = Callable[[int, int], float]
"""The standard deviation of Gaussian weights, from their fan-in and fan-out."""


def gaussian(deviation: float) -> Deviation:
    return lambda fan_in, fan_out: deviation


def he(fan_in: int, fan_out: int) -> float:
    return math.sqrt(2 / fan_in)


def he_backward(fan_in: int, fan_out: int) -> float:
    """He's fan-out mode, which preserves the variance of gradients and not of activations."""
    return math.sqrt(2 / fan_out)


def xavier(fan_in: int, fan_out: int) -> float:
    return math.sqrt(2 / (fan_in + fan_out))


def random_weights(shape: Shape, deviation: Deviation, rng: Rng) -> NDArray[np.float32]:
    """Gaussian weights. Without a generator, a placeholder that takes no memory."""
    if not rng:
        return np.broadcast_to(np.float32(0), shape)
    *window, inputs, outputs = shape
    area = math.prod(window)
    scale = np.float32(deviation(area * inputs, area * outputs))
    return rng.standard_normal(shape, np.float32) * scale
