"""Partial sums in a type that is at least as wide as XLA's own accumulator.

XLA adds up a product or a convolution in at least 32 bits, and rounds once at the end.
A partial sum can be far larger than the whole, so rounding each one could lose all of its digits.
"""

from typing import Any

import jax
import numpy as np
from jax import lax

from ... import _jax
from ..._ir import CONVOLUTION, accumulator_for, widened
from .rule import Call

_SCATTERS = {
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_add,
    "scatter-max": lax.scatter_max,
    "scatter-min": lax.scatter_min,
    "scatter-mul": lax.scatter_mul,
    "scatter-sub": lax.scatter_sub,
}


def partial_result(call: Call, static: Any, start: Any, *operands: Any) -> Any:
    """The `run` of a tiling rule whose tiles are added up."""
    return unrounded(call, *operands)


def unrounded(call: Call, *operands: Any, **changes: Any) -> Any:
    """Applies the operation, and leaves its result in the accumulator's type."""
    if call.name == "dot_general":
        return _product(call, *operands)
    wide = accumulator_for(call.outputs[0].dtype)
    if wide == call.outputs[0].dtype and all(
        jax.typeof(x).dtype == aval.dtype for x, aval in zip(operands, call.operands, strict=True)
    ):
        return call.bind(*operands, **changes)
    if call.name == "ragged_dot_general":
        return call.bind(*map(widened, operands), preferred_element_type=wide)
    if call.name == CONVOLUTION:
        return call.bind(*_of_one_type(*operands), preferred_element_type=wide, **changes)
    operands = tuple(map(widened, operands))
    if call.name == "convert_element_type":
        return call.bind(*operands, new_dtype=wide)
    if call.name in _SCATTERS:
        # The equation's own update function is a jaxpr for the narrow type.
        names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
        return _SCATTERS[call.name](*operands, **{name: call.parameters[name] for name in names})
    return call.bind(*operands, **changes)


def _product(call: Call, left: Any, right: Any) -> Any:
    precision, dtype = call.parameters["precision"], call.outputs[0].dtype
    wide, on_cpu = accumulator_for(dtype), jax.default_backend() == "cpu"
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        algorithm_type = (
            wide if precision.accumulation_type is None else np.dtype(precision.accumulation_type)
        )
        types = _jax.operand_types(precision, call.operands[0].dtype, call.operands[1].dtype, dtype)
        # A back end may add in more bits than the algorithm names, as the CPU does.
        if accumulator_for(algorithm_type) != algorithm_type or (
            on_cpu and np.dtype(types[0]).itemsize < 4
        ):
            left, right, precision = left.astype(types[0]), right.astype(types[1]), None
        elif algorithm_type.itemsize > wide.itemsize:
            wide = algorithm_type
    if on_cpu:
        # Up to JAX 0.11, the CPU lacks a kernel for some bfloat16 products with a float32 result.
        left, right = widened(left), widened(right)
    with _jax.x64_if_needed([wide]):
        return call.bind(left, right, precision=precision, preferred_element_type=wide)


def _of_one_type(*operands: Any) -> list[Any]:
    is_mixed = len({jax.typeof(x).dtype for x in operands}) > 1
    return list(map(widened, operands) if is_mixed else operands)
