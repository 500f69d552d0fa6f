"""What an equation comes to when JAX lowers it for a platform."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
from jax._src import config, xla_bridge
from jax._src.interpreters import mlir
from jax.extend import core

from .jaxpr import Jaxpr, has_effects, typed_as

INLINED = (
    *("bcoo_", "bcsr_", "coo_", "csr_", "todense", "broadcast_to", "scaled_dot"),
    *("custom_linear_solve", "custom_vmap_call", "linear_call", "remat_opt"),
)
"""The name prefixes of JAX's own primitives that only stand for other operations."""

ACROSS_VMAP = frozenset({"unvmap_all", "unvmap_any", "unvmap_max"})
"""Equinox's reductions over the axes of `vmap`, with which its loops run until every element is
done. What an element gets doesn't depend on the others."""

_WITH_OPTIONAL_CUSPARSE = frozenset({"bcoo_dot_general", "bcsr_dot_general"})


def backend_of(device: jax.Device) -> Literal["cpu", "cuda", "other"]:
    """ROCm's and oneAPI's devices have the platform "gpu" too."""
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        return "cuda"
    return "cpu" if device.platform == "cpu" else "other"


def lowering_platform(device: jax.Device) -> str:
    is_cuda = backend_of(device) == "cuda"
    return "cuda" if is_cuda else xla_bridge.canonicalize_platform(device.platform)


def branch_for(equation: core.JaxprEqn, platform: str) -> Jaxpr | None:
    """The platform's branch, if this `cond` is from `lax.platform_dependent`. It takes all operands
    but the first."""
    if equation.primitive.name != "cond":
        return None
    platforms = equation.params.get("branches_platforms") or ()
    for names, branch in zip(platforms, equation.params["branches"], strict=False):
        if names is None or platform in names:
            return branch
    return None


def definition_of(equation: core.JaxprEqn, platform: str) -> Callable[..., Any] | None:
    """The function that JAX traces to lower the equation, as it does for most libraries'
    primitives. None if the primitive has a kernel of its own."""
    primitive = equation.primitive
    function = _traced_for_lowering(primitive)
    if not function or primitive.name in ACROSS_VMAP or has_effects(equation):
        return None
    if _is_built_in(function) and not primitive.name.startswith(INLINED):
        return None
    if primitive in mlir._platform_specific_lowerings.get(platform, ()):
        is_optional = primitive.name in _WITH_OPTIONAL_CUSPARSE
        if not is_optional or config.bcoo_cusparse_lowering.value:
            return None
    avals = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None

    def defined(*operands: Any) -> list[Any]:
        outputs = jax.tree.leaves(function(*operands, **equation.params))
        return [typed_as(var.aval, x) for var, x in zip(equation.outvars, outputs, strict=True)]

    return defined


def _traced_for_lowering(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The function that the primitive's rule gave to `mlir.lower_fun`, if any."""
    entry = mlir._lowerings.get(primitive)
    if not entry or getattr(entry.rule, "__qualname__", "") != "lower_fun.<locals>.f_lowered":
        return None
    return inspect.getclosurevars(entry.rule).nonlocals["fun"]


def _is_built_in(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    module = getattr(inspect.unwrap(function), "__module__", None) or "jax"
    return module.partition(".")[0] in ("jax", "shoehorn")
