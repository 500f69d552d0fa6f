"""Finds the `jit` in a function that has one already: JAX's, or a library's own."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Jit(NamedTuple):
    jitted: Any
    args: tuple[Any, ...] = ()
    """The arguments that are bound to it, as by a method or a `partial`."""
    kwargs: Mapping[str, Any] = {}

    def method(self, name: str) -> Callable[..., Any]:
        method = self.jitted if name == "__call__" else getattr(self.jitted, name)
        if not self.args and not self.kwargs:
            return method
        return functools.partial(method, *self.args, **self.kwargs)

    def around(self, inner: "Jit") -> "Jit":
        """These bound arguments, applied to `inner` in place of this one's function."""
        return Jit(inner.jitted, (*inner.args, *self.args), {**inner.kwargs, **self.kwargs})


def jit_in(function: Any) -> Jit | None:
    """The function's `jit`, or None. A transformation of a jitted function has none, though it
    copies that function's attributes."""
    if hasattr(type(function), "lower") and hasattr(function, "__wrapped__"):
        return Jit(function)
    if inspect.ismethod(function):
        outer = Jit(function.__func__, (function.__self__,))
    # As `functools.partial`, and Equinox's and JAX's own.
    elif all(hasattr(function, name) for name in ("func", "args", "keywords")):
        outer = Jit(function.func, function.args, function.keywords)
    else:
        return None
    inner = jit_in(outer.jitted)
    return inner and outer.around(inner)
