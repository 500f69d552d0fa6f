"""The primitives that give other values each time they run, though they declare no effect.

Callbacks and foreign calls that are declared pure are taken at their word, as XLA takes them.
"""

from weakref import WeakKeyDictionary

from jax.extend import core

TRANSFER = "shoehorn_transfer"

_bodies = WeakKeyDictionary[core.Jaxpr, bool]()


def is_stateful(equation: core.JaxprEqn) -> bool:
    """Whether the equation, or any inside it, gives other values each time it runs."""
    is_itself = equation.primitive.name == TRANSFER or draws_without_key(equation)
    return is_itself or any(map(_has_stateful, core.jaxprs_in_params(equation.params)))


def _has_stateful(jaxpr: core.Jaxpr) -> bool:
    if jaxpr not in _bodies:
        _bodies[jaxpr] = any(map(is_stateful, jaxpr.eqns))
    return _bodies[jaxpr]


def draws_without_key(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "call_exported":
        return "stablehlo.rng " in equation.params["exported"].mlir_module()
    return equation.primitive.name == "rng_uniform" or counts_its_runs(equation)


def counts_its_runs(equation: core.JaxprEqn) -> bool:
    """Whether it is cuDNN's attention with dropout, or its gradient. Their mask depends on how
    often they have run."""
    is_attention = equation.primitive.name.startswith("dot_product_attention")
    return is_attention and equation.params.get("dropout_rate", 0) > 0
