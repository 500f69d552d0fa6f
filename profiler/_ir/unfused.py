"""A quick estimate of a jaxpr's memory, without fusion. It is 100 times as fast as `flatten`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from .. import _jax
from .graph import size_of


def unfused_peak(jaxpr: _jax.Jaxpr, donated: Sequence[bool]) -> int:
    """The most bytes live at once, with the arguments, if every equation's outputs are stored."""
    inner = _jax.unpack_jaxpr(jaxpr)[0]
    freed = [var for var, is_donated in zip(inner.invars, donated, strict=True) if is_donated]
    return _bytes_of([*inner.constvars, *inner.invars]) + _peak(inner, freed, {})


def _peak(jaxpr: Any, freed_arguments: Sequence[Any], known: dict[int, int]) -> int:
    """The peak on top of the arguments. `known` caches the peaks of bodies, by their ids."""
    last_reads = dict.fromkeys(freed_arguments, 0)
    for position, equation in enumerate(jaxpr.eqns):
        for var in equation.invars:
            if type(var) is not core.Literal and var in last_reads:
                last_reads[var] = position
        last_reads.update(dict.fromkeys(equation.outvars, position))
    results = {var for var in jaxpr.outvars if type(var) is not core.Literal}
    dying = defaultdict(list)
    for var in last_reads.keys() - results:
        dying[last_reads[var]].append(var)

    live = peak = 0
    for position, equation in enumerate(jaxpr.eqns):
        inside = 0
        for body in core.jaxprs_in_params(equation.params):
            if id(body) not in known:
                known[id(body)] = _peak(body, (), known)
            inside = max(inside, known[id(body)])
        made = _bytes_of(equation.outvars)
        peak = max(
            peak, live + (max(made, inside) if _jax.called_jaxpr(equation) else made + inside)
        )
        live += made - _bytes_of(dying[position])
    return peak


def _bytes_of(variables: Sequence[Any]) -> int:
    return sum(size_of(var.aval) for var in variables)
