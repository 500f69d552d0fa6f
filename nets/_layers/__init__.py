"""Layers in plain JAX, which classifiers and detectors are both made of."""

from .base import Built, Layer, Rng, Shape, TooSmallError, Tree
from .basic import (
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    GlobalAverage,
    LocalResponseNorm,
    Padding,
    Pool,
    Relu,
    Subsample,
)
from .combinators import Branches, Chain, Residual, TracedOnce
from .initialisers import Deviation, gaussian, he, he_backward, xavier
from .scanned import block_names, with_scans

__all__ = [
    "BatchNorm",
    "Branches",
    "Built",
    "Chain",
    "Conv",
    "Dense",
    "Deviation",
    "Dropout",
    "GlobalAverage",
    "Layer",
    "LocalResponseNorm",
    "Padding",
    "Pool",
    "Relu",
    "Residual",
    "Rng",
    "Shape",
    "Subsample",
    "TooSmallError",
    "TracedOnce",
    "Tree",
    "block_names",
    "gaussian",
    "he",
    "he_backward",
    "with_scans",
    "xavier",
]
