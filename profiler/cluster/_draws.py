"""Gives each microbatch its own part of the random numbers that the whole batch would get."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .. import _jax
from ..plan._flatten import Builder
from ..plan._graph import Graph, Op
from ..plan._way import Call, with_item
from ..plan._ways import can_draw_in_pieces, draw_piece

_DRAWS = "random_bits", "random_split"


def batch_axes(graph: Graph, prime: int) -> list[int | None]:
    """For each draw, the axis that runs along the examples, if it has one."""
    if any(_draws_inside(op.equation) for op in graph.ops if op.equation):
        warnings.warn(
            "This step draws random numbers inside a loop or a branch, where all microbatches get "
            "the same ones. Pass a key for each example with the batch to avoid that.",
            stacklevel=6,
        )
    shapes = (op.equation.params["shape"] for op in graph.ops if op.equation and op.name in _DRAWS)
    return [next((a for a, n in enumerate(shape) if n % prime == 0), None) for shape in shapes]


def with_own_draws(graph: Graph, axes: Sequence[int | None], parts: int) -> Graph:
    """The graph's last argument is the microbatch's number, of so many."""
    builder, number, remaining = Builder(graph), graph.arguments[-1], iter(axes)
    for op in graph.ops:
        if op.equation and op.name in _DRAWS and (axis := next(remaining)) is not None:
            call = Call(op.equation, [graph.avals[op.inputs[0]]], [graph.avals[op.outputs[0]]])
            operands = number, *op.operands
            body = builder.trace(partial(_own_draw, op, call, axis, parts), operands, op.origins)
            drawn = builder.inline(body, operands, op.origins, as_it_is=True)
            builder.ops.append(Op(None, tuple(drawn), op.outputs, op.origins))
        else:
            builder.ops.append(op)
    return builder.finish(graph)


def _own_draw(op: Op, call: Call, axis: int, parts: int, number: jax.Array, key: Any) -> Any:
    if op.name == "random_bits" and can_draw_in_pieces(call, parts):
        whole = with_item(call.shape, axis, parts * call.shape[axis])
        return _piece(number, key, whole=whole, axis=axis, parts=parts).astype(
            call.outputs[0].dtype
        )
    if op.name == "random_split" and len(call.shape) == 1:
        # With JAX's default generator, these are the very keys that splitting gives.
        places = number * np.uint32(call.shape[0]) + jnp.arange(call.shape[0], dtype=np.uint32)
        return jax.vmap(partial(jax.random.fold_in, key))(places)
    folded = jax.vmap(jax.random.fold_in, (0, None))(key.reshape(-1), number)
    return call.bind(folded.reshape(key.shape))


@_jax.as_primitive
def _piece(number: jax.Array, key: Any, *, whole: tuple[int, ...], axis: int, parts: int) -> Any:
    length = whole[axis] // parts
    return draw_piece(whole, axis, length, number * np.uint32(length), key)


def _draws_inside(equation: core.JaxprEqn) -> bool:
    return any(
        inner.primitive.name == "random_bits" or _draws_inside(inner)
        for inner in _jax.nested_equations(equation)
    )
