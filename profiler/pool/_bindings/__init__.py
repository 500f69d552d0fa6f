"""The native library as Python sees it, and what works without it. It needs no JAX or NumPy."""

from .arena import Allocation, Arena, PoolStats, Watch, ceiling, padded
from .library import (
    IS_BUILT,
    PATH,
    UNLIMITED,
    NoNativeLibraryError,
    Place,
    check,
    enter,
    keeping_the_gil,
    leave,
    native,
)
from .support import can_offload, check_library, check_offloading, check_pool

__all__ = [
    "IS_BUILT",
    "PATH",
    "UNLIMITED",
    "Allocation",
    "Arena",
    "NoNativeLibraryError",
    "Place",
    "PoolStats",
    "Watch",
    "can_offload",
    "ceiling",
    "check",
    "check_library",
    "check_offloading",
    "check_pool",
    "enter",
    "keeping_the_gil",
    "leave",
    "native",
    "padded",
]
