"""Reads a Pascal VOC folder, and makes the detector's inputs of it."""

from .examples import Example, fingerprint, read_listed, read_split, undamaged, warn
from .folder import ALL, VocFolder
from .loader import ImageLoader
from .outlines import read_outlines
from .splits import default_test_split, default_train_split, holding_out

__all__ = [
    "ALL",
    "Example",
    "ImageLoader",
    "VocFolder",
    "default_test_split",
    "default_train_split",
    "fingerprint",
    "holding_out",
    "read_listed",
    "read_outlines",
    "read_split",
    "undamaged",
    "warn",
]
