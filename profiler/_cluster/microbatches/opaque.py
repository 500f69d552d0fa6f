"""Operations without a tiling rule, such as a custom kernel, whose parameters hold their shapes.

The step is traced again for another size of batch, and the operation is taken from that trace. Its
shapes there show where the examples lie. It is trusted to keep them apart, unless JAX's own
definition says that it doesn't.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from jax.extend import core

from ... import _jax
from ..._ir import Graph, Op
from .axes import Axes, BatchAxis, Tiling, agree


class OpaqueOperations:
    def __init__(self, trace: Callable[[int], _jax.Jaxpr], batch_size: int, prime: int) -> None:
        self._trace, self._batch_size, self._prime = cache(trace), batch_size, prime
        self._counterparts = cache(self._pair_up)

    def find_tiling(self, graph: Graph, op: Op, known: Axes) -> Tiling | None:
        if _mixes_examples(op):
            return None
        avals = [graph.aval_of(x) for x in op.operands + op.outputs]
        for equation in self._counterparts(op.name, self._prime)[id(op.equation)]:
            axes = self._axes(_shapes(avals), _shapes_of(equation), known)
            if axes and agree(known, axes):
                return Tiling(axes[: len(op.operands)], axes[len(op.operands) :], is_opaque=True)
        return None

    def resized(self, op: Op, size: int, avals: Sequence[Any]) -> core.JaxprEqn | None:
        """`avals` are those of its operands and outputs for a microbatch of that size."""
        equations = self._counterparts(op.name, size)[id(op.equation)]
        return next((own for own in equations if _shapes_of(own) == _shapes(avals)), None)

    def _pair_up(self, name: str, size: int) -> dict[int, list[core.JaxprEqn]]:
        """An equation in a function that is called twice has two counterparts."""
        ours, theirs = (
            list(_named(name, _jax.unpack_jaxpr(self._trace(own))[0].eqns))
            for own in (self._batch_size, size)
        )
        counterparts = defaultdict(list)
        if len(ours) == len(theirs):
            for equation, other in zip(ours, theirs, strict=True):
                counterparts[id(equation)].append(other)
        return counterparts

    def _axes(self, shapes: list[Any], probed: list[Any], known: Axes) -> Axes | None:
        if list(map(len, shapes)) != list(map(len, probed)):
            return None
        strides = {s[own.axis]: own.stride for s, own in zip(shapes, known, strict=True) if own}
        axes: list[BatchAxis | None] = []
        for shape, other in zip(shapes, probed, strict=True):
            changed = [axis for axis, length in enumerate(shape) if length != other[axis]]
            if not changed:
                axes.append(None)
                continue
            length = shape[changed[0]]
            if len(changed) > 1 or length * self._prime != other[changed[0]] * self._batch_size:
                return None
            axes.append(BatchAxis(changed[0], strides.get(length, length // self._batch_size)))
        return tuple(axes)


def _mixes_examples(op: Op) -> bool:
    assert op.equation
    inner = _jax.all_equations(_jax.nested_equations(op.equation))
    return op.name == "cholesky_update" or any(own.primitive.name == "random_bits" for own in inner)


def _named(name: str, equations: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    for equation in equations:
        if equation.primitive.name == name:
            yield equation
        else:
            yield from _named(name, _jax.nested_equations(equation))


def _shapes(avals: Iterable[Any]) -> list[tuple[int, ...]]:
    return [aval.shape for aval in avals]


def _shapes_of(equation: core.JaxprEqn) -> list[tuple[int, ...]]:
    return _shapes(var.aval for var in (*equation.invars, *equation.outvars))
