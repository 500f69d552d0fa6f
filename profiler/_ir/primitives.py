"""What the planner knows about JAX's primitives. One that is in no list is simply opaque."""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend import core

from .. import _jax
from .graph import Op, size_of
from .regions import ENTER, LEAVE
from .stateful import counts_its_runs

CONVOLUTION = "conv_general_dilated"

LIBRARY_CALLS = frozenset({CONVOLUTION, "dot_general"})
"""Products and convolutions, whose operands and results are in memory whatever XLA fuses."""

LOOPS = frozenset({"scan", "while", "cond"})
"""The control flow that stays one operation with bodies. It includes `cond`."""

_RETYPINGS = frozenset({"name", "pvary", "reshard", "sharding_constraint"})

VIEWS = _RETYPINGS | {
    *("broadcast_in_dim", "copy", "reshape", "rev", "squeeze", "transpose"),
    *(ENTER.name, LEAVE.name),
}

_ARITHMETIC = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi div eq
    eq_to erf erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag integer_pow is_finite le le_to
    log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square
    or polynomial population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan
    tanh tanpi xor
    """.split()  # noqa: SIM905
)

_SPECIAL_FUNCTIONS = frozenset(
    """
    bessel_i0e bessel_i1e digamma erf_inv igamma igamma_grad_a igammac lgamma polygamma
    random_gamma_grad regularized_incomplete_beta zeta
    """.split()  # noqa: SIM905
)

ELEMENTWISE = _ARITHMETIC | _RETYPINGS | _SPECIAL_FUNCTIONS | {"copy", "layout_constraint"}

CHEAP = (
    VIEWS | _ARITHMETIC | {"concatenate", "dynamic_slice", "iota", "pad", "slice", "stack", "tile"}
)
"""The primitives that fuse into their consumer, where redoing them costs next to nothing."""

_OWN_KERNELS = (
    *(CONVOLUTION, "dot_product_attention", "ffi_call", "pallas_call", "fft", "sort", "top_k"),
    *("cholesky", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve", "ragged_dot"),
)

_FUSING = ("max_pool_", "scatter", "gather", "dynamic_update_slice", "erf_inv")

_NEED_REAL_INPUTS = frozenset({"while", "pure_callback", "ffi_call", "pallas_call"})


def has_own_kernel(op: Op) -> bool:
    """Whether it calls a library's or a user's kernel, whose time and workspace no shape tells."""
    return op.name.startswith(_OWN_KERNELS) and not op.has_effects


def fuses_operands(op: Op, reductions: bool) -> bool:
    """Whether XLA fuses cheap producers into the operation, and so needn't store its operands."""
    if op.name.startswith(("reduce_", "arg")) and op.name not in CHEAP:
        return reductions
    return op.name in CHEAP or op.name.startswith(_FUSING)


def can_be_tried(ops: Iterable[Op]) -> bool:
    """Whether they may be timed on zeros. Such a run must end, and call none of the user's code."""
    return all(_can_run_on_zeros(op.equation) for op in ops if op.equation)


def _can_run_on_zeros(equation: core.JaxprEqn) -> bool:
    return (
        not _jax.has_effects(equation)
        and not counts_its_runs(equation)
        and equation.primitive.name not in _NEED_REAL_INPUTS
        and all(map(_can_run_on_zeros, _jax.nested_equations(equation)))
    )


def operations_run(equation: core.JaxprEqn) -> int:
    """Counts the equation and those inside it, once for each iteration of a scan."""
    repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
    return 1 + repeats * sum(map(operations_run, _jax.nested_equations(equation)))


def work(equation: core.JaxprEqn) -> tuple[float, float]:
    """A rough count of an equation's flops and of the bytes that it moves."""
    name, parameters = equation.primitive.name, equation.params
    if name in CHEAP:
        return 0, 0
    moved = sum(size_of(var.aval) for var in (*equation.invars, *equation.outvars))
    if name in LIBRARY_CALLS:
        left, right, output = (var.aval.shape for var in (*equation.invars, *equation.outvars))  # type: ignore[attr-defined]
        if name == "dot_general":
            depth = math.prod(left[axis] for axis in parameters["dimension_numbers"][0][0])
        else:
            depth = math.prod(right) // max(1, right[parameters["dimension_numbers"].rhs_spec[0]])
        return 2 * depth * math.prod(output), moved
    if name.startswith("dot_product_attention"):
        return _attention_arithmetic(equation), moved
    if name in ("fft", "ragged_dot_general", "triangular_solve"):
        return _arithmetic_of(equation), moved
    inner = list(map(work, _jax.nested_equations(equation)))
    repeats = parameters["length"] if name == "scan" else 1
    return repeats * sum(flops for flops, _ in inner), moved + repeats * sum(b for _, b in inner)


def _arithmetic_of(equation: Any) -> float:
    first, output = equation.invars[0].aval, equation.outvars[0].aval
    if equation.primitive.name == "fft":
        return 5 * output.size * math.log2(max(1, math.prod(equation.params["fft_lengths"])))
    if equation.primitive.name == "triangular_solve":
        return output.size * first.shape[-1]
    summed = equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
    return 2 * output.size * math.prod(first.shape[axis] for axis in summed)


def _attention_arithmetic(equation: Any) -> float:
    """Two products of the weights' size, or five for the gradient. A causal mask halves them."""
    query, key = (var.aval for var in equation.invars[:2])
    parameters, is_gradient = equation.params, "bwd" in equation.primitive.name
    keys = key.shape[-2 if parameters["layout"] else -3]
    keys = min(keys, parameters.get("sliding_window_length") or keys)
    share = 0.5 if "CAUSAL" in str(parameters.get("mask_type")) else 1
    return (5 if is_gradient else 2) * 2 * query.size * keys * share
