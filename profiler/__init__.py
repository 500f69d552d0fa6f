"""Fits a JAX step into a byte budget on our own allocator, and shows where the bytes go."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._errors import UnsupportedError

__all__ = [
    "BudgetError",
    "HostArray",
    "UnsupportedError",
    "fit",
    "fit_every_jit",
    "install",
    "profile",
    "split",
]

# Each is imported when it is first used, so that `pool` can be imported without JAX.
_MODULES = {
    "BudgetError": "._fit",
    "HostArray": "._fit",
    "fit": "._fit",
    "fit_every_jit": "._fit",
    "install": ".pool._xla",
    "profile": "._record",
    "split": "._cluster",
}

if TYPE_CHECKING:
    from ._cluster import split
    from ._fit import BudgetError, HostArray, fit, fit_every_jit
    from ._record import profile
    from .pool._xla import install
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Under `shoehorn run` this imports our modules, so none of them may be half imported.
        import_module("jax")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
