"""The axes that `vmap` has given a foreign call or a Pallas kernel, and the call for fewer rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
from jax._src import callback, ffi
from jax._src.interpreters import batching
from jax.extend import core

from .jaxpr import scopes_of, unpack_jaxpr

_WITH_LEADING_AXES = ("broadcast_all", "expand_dims")


class _Vmapped(str):
    """A scope that no user's can be taken for."""


@cache
def note_vmapped_calls() -> None:
    """A foreign call's `vmap_method` says that it takes leading axes, but not whether it has any.
    From now on, each `vmap` of one leaves a scope on its equation."""
    for primitive in (ffi.ffi_call_p, callback.pure_callback_p):
        rule = batching.fancy_primitive_batchers[primitive]
        batching.fancy_primitive_batchers[primitive] = partial(_noted, rule)


def _noted(rule: Callable[..., Any], axis: Any, operands: Any, dims: Any, **parameters: Any) -> Any:
    if parameters.get("vmap_method") in _WITH_LEADING_AXES and any(type(d) is int for d in dims):
        rule = jax.named_scope(_Vmapped("vmapped"))(rule)
    return rule(axis, operands, dims, **parameters)


def vmapped_rank(equation: core.JaxprEqn) -> int:
    """How many of a foreign call's leading axes come from `vmap`."""
    return sum(isinstance(scope, _Vmapped) for scope in scopes_of(equation))


def vmapped_grid_axes(equation: core.JaxprEqn) -> Iterator[tuple[int, list[int | None]]]:
    """Each grid axis of a Pallas call that `vmap` added, with each operand's and output's axis."""
    mapping = equation.params["grid_mapping"]
    is_plain = len(mapping.block_mappings) == len(equation.invars) + len(equation.outvars)
    for grid_axis in mapping.vmapped_dims if is_plain else ():
        axes = []
        for block in mapping.block_mappings:
            index_map = unpack_jaxpr(block.index_map_jaxpr)[0]
            found = (n for n, x in enumerate(index_map.outvars) if x is index_map.invars[grid_axis])
            axes.append(next(found, None))
        yield grid_axis, axes


def with_shorter_grid(
    equation: core.JaxprEqn, grid_axis: int, axes: list[int | None], length: int
) -> dict[str, Any]:
    """The parameters that change when a Pallas call runs on `length` rows of that grid axis."""
    mapping, blocks = equation.params["grid_mapping"], []
    for block, axis in zip(mapping.block_mappings, axes, strict=True):
        shape = [length if n == axis else size for n, size in enumerate(block.array_aval.shape)]
        blocks.append(replace(block, array_aval=block.array_aval.update(shape=tuple(shape))))
    grid = tuple(length if n == grid_axis else size for n, size in enumerate(mapping.grid))
    outputs = zip(equation.params["out_avals"], blocks[len(equation.invars) :], strict=True)
    return {
        "grid_mapping": replace(mapping, grid=grid, block_mappings=tuple(blocks)),
        "out_avals": tuple(aval.update(shape=block.array_aval.shape) for aval, block in outputs),
    }
