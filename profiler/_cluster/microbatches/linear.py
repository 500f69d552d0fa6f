"""The primitives that are linear, so that they can be applied to each term of a sum."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ..._ir import LIBRARY_CALLS, VIEWS, Graph, Op

_OF_FIRST_OPERAND = VIEWS | frozenset(
    """
    conj convert_element_type cumsum div dynamic_slice gather imag neg real reduce_sum
    reduce_window_sum slice split stop_gradient tile unstack
    """.split()  # noqa: SIM905
)
_OF_EITHER_OPERAND = LIBRARY_CALLS | {"mul"}
_OF_ALL_TOGETHER = {
    **dict.fromkeys(("add", "add_any", "sub", "concatenate", "stack", "pad"), slice(None)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
    "scatter-sub": slice(0, 3, 2),
}


def summands(graph: Graph, op: Op, terms: Sequence[int]) -> Sequence[int] | None:
    """The operands that must be terms of a sum if those in `terms` are. None if nonlinear."""
    if op.name in _OF_ALL_TOGETHER:
        together = range(len(op.operands))[_OF_ALL_TOGETHER[op.name]]
        return together if set(terms).issubset(together) else None
    if op.name in _OF_EITHER_OPERAND:
        return terms if len(terms) == 1 else None
    if op.name not in _OF_FIRST_OPERAND or list(terms) != [0]:
        return None
    old, new = graph.aval_of(op.operands[0]).dtype, graph.avals[op.outputs[0]].dtype
    if not jnp.issubdtype(new, np.inexact) and (op.name == "div" or new != old):
        return None
    fill = op.equation.params.get("fill_value") if op.equation else None
    return None if fill and not np.isnan(fill) else terms
