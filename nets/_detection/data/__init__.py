"""Reads a Pascal VOC folder, and makes the detector's inputs of it."""

from .examples import Example, fingerprint, read_listed, read_split, undamaged, warn
from .folder import ALL, VocFolder
from .loader import ImageLoader
from .outlines import read_outlines
from .splits import holding_out, usual_test_split, usual_train_split

__all__ = [
    "ALL",
    "Example",
    "ImageLoader",
    "VocFolder",
    "fingerprint",
    "holding_out",
    "read_listed",
    "read_outlines",
    "read_split",
    "undamaged",
    "usual_test_split",
    "usual_train_split",
    "warn",
]
