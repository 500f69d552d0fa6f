"""A fitted function under `jit`, `scan`, `grad` or `vmap`, where it isn't what is compiled.

Its equations get a named scope that carries its constraints. JAX hands scopes on through every
transformation, so they are found again in whichever program is lowered in the end.
"""

import jax

from .. import _jax
from .request import Constraint
from .share import RisingShare

_is_any_marked = False


class _Mark(str):
    __slots__ = ("constraints", "is_checkpointed")

    constraints: tuple[Constraint, ...]
    is_checkpointed: bool


def marked(jaxpr: _jax.Jaxpr, constraints: tuple[Constraint, ...]) -> _jax.Jaxpr:
    """The jaxpr under a scope that carries the constraints.

    Outside any `jit`, `grad` runs the forward and the backward pass as two programs, and no plan
    could drop what the first hands to the second. So there it is checkpointed, which gives the
    second program both passes.
    """
    global _is_any_marked
    _is_any_marked = True
    return _marked(jaxpr, constraints, _jax.is_under_eager_grad() and not jaxpr.effects)


@_jax.cached_by_jaxpr
def _marked(
    jaxpr: _jax.Jaxpr, constraints: tuple[Constraint, ...], is_checkpointed: bool
) -> _jax.Jaxpr:
    mark = _Mark("shoehorn_fit")
    mark.constraints, mark.is_checkpointed = constraints, is_checkpointed
    function = _jax.as_function(jaxpr)
    function = jax.checkpoint(function) if is_checkpointed else function
    with _jax.x64_if_needed(_jax.dtypes_of(jaxpr.in_avals)):
        return _jax.retraced(jaxpr, jax.named_scope(mark)(function))


def constraints_within(jaxpr: _jax.Jaxpr) -> tuple[Constraint, ...]:
    """The constraints of the fitted functions that the jaxpr calls."""
    return _constraints_within(jaxpr) if _is_any_marked else ()


@_jax.cached_by_jaxpr
def _constraints_within(jaxpr: _jax.Jaxpr) -> tuple[Constraint, ...]:
    found: dict[Constraint, None] = {}
    for equation in _jax.all_equations(_jax.unpack_jaxpr(jaxpr)[0].eqns):
        for mark in _jax.scopes_of(equation):
            if isinstance(mark, _Mark):
                # A share is of what both passes need, so it isn't for the forward one alone.
                is_forward = mark.is_checkpointed and not _jax.is_gradient(equation)
                for constraint in mark.constraints:
                    if not (is_forward and isinstance(constraint.budget, RisingShare)):
                        found[constraint] = None
    return tuple(found)
