"""Where the outputs of a jaxpr come from."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from .. import _jax

# A scan or a vmap along another axis than the first moves it to the front, and back again.
_MOVES = {"transpose", "copy", "sharding_constraint", "reshard"}


def forwarded_inputs(jaxpr: _jax.Jaxpr) -> list[int | None]:
    """For each output, the index of the input that it merely forwards, or None."""
    inner = _jax.unpack_jaxpr(jaxpr)[0]
    inputs: dict[int, int | None] = {id(var): number for number, var in enumerate(inner.invars)}
    for equation in inner.eqns:
        for output, operand in zip(equation.outvars, _forwarded_operands(equation), strict=False):
            inputs[id(output)] = inputs.get(id(operand))
    return [inputs.get(id(var)) for var in inner.outvars]


def outputs_feeding_rest(jaxpr: _jax.Jaxpr, count: int) -> set[int]:
    """The indices of those among the first `count` outputs that a later one is computed from."""
    inner = _jax.unpack_jaxpr(jaxpr)[0]
    needed = set(map(id, inner.outvars[count:]))
    for equation in reversed(inner.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return {number for number, var in enumerate(inner.outvars[:count]) if id(var) in needed}


def _forwarded_operands(equation: core.JaxprEqn) -> Sequence[Any]:
    if equation.primitive.name in _MOVES:
        return equation.invars
    each = []
    for body in _bodies(equation):
        # A branch's index, or the constants of a loop's condition, come first.
        operands = equation.invars[len(equation.invars) - len(_jax.unpack_jaxpr(body)[0].invars) :]
        each.append([None if n is None else operands[n] for n in forwarded_inputs(body)])
    return [
        first if all(other is first for other in others) else None
        for first, *others in zip(*each, strict=True)
    ]


def _bodies(equation: core.JaxprEqn) -> Sequence[_jax.Jaxpr]:
    """The jaxprs whose outputs become the equation's."""
    match equation.primitive.name:
        case "cond":
            return equation.params["branches"]
        case "while":
            return [equation.params["body_jaxpr"]]
        case "scan" | "shard_map":
            return [equation.params["jaxpr"]]
    body = _jax.called_jaxpr(equation)
    return [] if body is None else [body]
