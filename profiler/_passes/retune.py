"""Makes XLA pick a convolution's algorithm again, among those with a smaller workspace.

XLA takes the fastest algorithm whatever its workspace, but passes over one that the pool refuses.
It then caches its choice by the convolution's HLO text. cuDNN only asks whether either operand's
precision is the highest, so other precisions with the same answer compute the same values, but miss
that cache.
"""

from dataclasses import replace

from jax.lax import Precision

from .._ir import Group, Op

LEANER_ALGORITHMS = (1, 2, 3)

_DEFAULT, _HIGH, _HIGHEST = Precision.DEFAULT, Precision.HIGH, Precision.HIGHEST
_WITH_TF32 = ((_DEFAULT, _HIGH), (_HIGH, _DEFAULT), (_HIGH, _HIGH), (_DEFAULT, _DEFAULT))
_WITHOUT_TF32 = ((_HIGHEST, _HIGH), (_HIGH, _HIGHEST), (_HIGHEST, _DEFAULT), (_DEFAULT, _HIGHEST))


def ops_to_compile(group: Group) -> list[Op]:
    """The group's operations, with its convolution changed so that it gets the chosen algorithm."""
    *before, last = group.ops
    return [*before, _with_other_precision(last, group.algorithm) if group.algorithm else last]


def _with_other_precision(op: Op, algorithm: int) -> Op:
    assert op.equation
    precision = op.equation.params["precision"] or (_DEFAULT, _DEFAULT)
    others = [
        pair
        for pair in (_WITHOUT_TF32 if _HIGHEST in precision else _WITH_TF32)
        if pair != precision
    ]
    parameters = {**op.equation.params, "precision": others[algorithm - 1]}
    return replace(op, equation=op.equation.replace(params=parameters))
