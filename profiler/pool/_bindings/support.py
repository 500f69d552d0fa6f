"""What this process can do: have the pool under XLA, and offload.

| Where                                    | The pool under XLA | Offloading |
|------------------------------------------|--------------------|------------|
| Without the native library               | no                 | no         |
| On a system without an allocator hook    | no                 | yes        |
| On a back end other than the CPU or CUDA | no                 | no         |

`shoehorn run` asks before it may import JAX, so only the questions about a device import it.
"""

import platform
from typing import TYPE_CHECKING

from ..._errors import UnsupportedError
from . import library

if TYPE_CHECKING:
    import jax

_FIT_WORKS = "Without it, fit and fit_every_jit work on XLA's own allocator"


def check_library(needed_for: str) -> None:
    if not library.IS_BUILT:
        raise library.NoNativeLibraryError(needed_for)


def check_pool(needed_for: str, device: "jax.Device | None" = None) -> None:
    """Raises unless the pool can replace XLA's allocator. Without a device, on the CPU and CUDA."""
    if lack := _lack_of_offloading(needed_for, device):
        raise UnsupportedError(lack)
    if not library.HAS_HOOK:
        system = {"Darwin": "macOS"}.get(platform.system(), platform.system())
        raise UnsupportedError(
            f"{needed_for} needs the pool in place of XLA's allocator, and Shoehorn has no "
            f"allocator hook for {system}.\n{_FIT_WORKS}, with every policy."
        )


def check_offloading(needed_for: str, device: "jax.Device | None" = None) -> None:
    if lack := _lack_of_offloading(needed_for, device):
        raise UnsupportedError(lack)


def can_offload(device: "jax.Device") -> bool:
    return not _lack_of_offloading("Offloading", device)


def _lack_of_offloading(needed_for: str, device: "jax.Device | None") -> str | None:
    # The device comes first, since a compiler wouldn't help it.
    if device is not None:
        from ... import _jax

        if _jax.backend_of(device) == "other":
            return (
                f"{needed_for} needs the CPU or CUDA, and JAX runs on {device.device_kind} here.\n"
                f"{_FIT_WORKS}, by recomputing and tiling."
            )
    return None if library.IS_BUILT else str(library.NoNativeLibraryError(needed_for))
