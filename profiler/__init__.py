"""Fits a JAX step into a byte budget on our own allocator, and shows where the bytes go."""

from .pool._pool import install
from .report._recording import profile
from .runtime._fit import fit
from .runtime._host_array import HostArray
from .runtime._room import BudgetError

__all__ = ["BudgetError", "HostArray", "fit", "install", "profile"]
