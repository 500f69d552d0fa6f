"""Data sets in, one container format out. Nothing here imports JAX."""

from ._container import DataError, read_images, read_labels, read_mean

__all__ = ["DataError", "read_images", "read_labels", "read_mean"]
