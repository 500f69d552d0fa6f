"""Data sets in, one container format out. Nothing here imports JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._damage import DataError

__all__ = ["DataError", "read_images", "read_labels", "read_mean", "read_picture"]

if TYPE_CHECKING:
    from ._pictures import read_picture
    from ._readers import read_images, read_labels, read_mean
else:
    # Importing NumPy takes as long as converting CIFAR-10, which has no need of it.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "._pictures" if name == "read_picture" else "._readers"
        return getattr(import_module(module, __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
