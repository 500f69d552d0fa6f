"""One allocator for the memory of GPUs, the host and files. It needs no JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Block", "Tier", "copy", "share_with_cupy", "share_with_torch"]

# Each is imported when it is first used, so that `shoehorn run` can ask `_support` without NumPy,
# whose threads would take the script's signals.
_MODULES = {
    "Block": "._block",
    "Tier": "._tier",
    "copy": "._block",
    "share_with_cupy": "._sharing",
    "share_with_torch": "._sharing",
}

if TYPE_CHECKING:
    from ._block import Block, copy
    from ._sharing import share_with_cupy, share_with_torch
    from ._tier import Tier
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
