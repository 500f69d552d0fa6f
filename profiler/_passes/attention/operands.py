"""Traces the operands of attention's products back to the 16-bit arrays that the kernel takes."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._ir import Op, Value, is_on_host
from .axes import Axes, Named, before_view, flat, only_reshapes
from .dataflow import Dataflow

NARROW_TYPES = np.dtype(jnp.bfloat16), np.dtype(np.float16)
FLOAT_TYPES = *NARROW_TYPES, np.dtype(np.float32)


class Scaled(NamedTuple):
    scale: float
    array: Named


def scaling(flow: Dataflow, op: Op) -> tuple[float, Value] | None:
    """The factor and the operand, if the operation casts between floats or multiplies by a
    number."""
    found, numbers = None, list(map(flow.number, op.operands)) if len(op.operands) == 2 else []
    if op.name in ("convert_element_type", "neg"):
        found = -1.0 if op.name == "neg" else 1.0, op.operands[0]
    elif op.name in ("mul", "div") and numbers[1]:
        found = numbers[1] if op.name == "mul" else 1 / numbers[1], op.operands[0]
    elif op.name == "mul" and numbers[0]:
        found = numbers[0], op.operands[1]
    if not found or not isinstance(found[1], Value) or not math.isfinite(found[0]):
        return None
    old, new = flow.graph.avals[found[1]], flow.graph.avals[op.outputs[0]]
    is_plain = old.shape == new.shape and old.dtype in FLOAT_TYPES and new.dtype in FLOAT_TYPES
    return (found[0], found[1]) if is_plain else None


def source_of(flow: Dataflow, array: Named, *, stops_at_narrow: bool) -> Scaled:
    """The array before any transposes, reshapes, casts and scalings. With `stops_at_narrow`, it
    doesn't look through a cast or a scaling that gives 16 bits."""
    graph, scale, (value, axes) = flow.graph, 1.0, array
    while op := graph.makers.get(value := flow.first(value)):
        stays = stops_at_narrow and graph.avals[value].dtype in NARROW_TYPES
        before = before_view(graph, op, axes) if op.inputs else None
        if before is not None and len(flat(before)) == len(flat(axes)):
            value, axes = op.inputs[0], before
        elif not stays and (scaled := scaling(flow, op)):
            scale, value = scale * scaled[0], scaled[1]
        else:
            break
    return Scaled(scale, Named(value, axes))


def narrow_operand(flow: Dataflow, product: Op, side: int, axes: Axes) -> Scaled | None:
    """The 16-bit array that a product's operand is a multiple of, or None."""
    if not isinstance(operand := product.operands[side], Value):
        return None
    found = source_of(flow, Named(operand, axes), stops_at_narrow=True)
    aval = flow.graph.avals[found.array.value]
    return found if aval.dtype in NARROW_TYPES and not is_on_host(aval) else None


def ends_narrow(flow: Dataflow, value: Value) -> bool:
    """Whether it is rounded to 16 bits before anything is computed from it."""
    graph, waiting = flow.graph, [value]
    while waiting:
        value = waiting.pop()
        if graph.avals[value].dtype in NARROW_TYPES:
            continue
        if value in graph.results:
            return False
        for op in flow.readers[value]:
            if not (op.name == "transpose" or only_reshapes(graph, op) or scaling(flow, op)):
                return False
            waiting.append(op.outputs[0])
    return True
