"""The tiling rules of each primitive. One that has none stays whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax import lax

from ... import _jax
from ..._ir import CHEAP, CONVOLUTION, ELEMENTWISE, Graph, Op, Operand, Value, once_per_graph
from . import indexed, kernels, linalg, random, windowed
from .accumulators import partial_result
from .rule import Call, Tile, TilingRule, with_item

_WITH_EMPTY_ARRAYS = CHEAP - {"reshape"} | {"split"}

_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
    "reduce_xor": lax.bitwise_xor,
}


@once_per_graph
def tiling_rules(graph: Graph, op: Op) -> list[TilingRule]:
    """The operation's usable rules, with those along leading axes first."""
    if op.has_effects or not op.outputs:
        return []
    return [rule for rule in all_rules(graph, op) if is_usable(graph, op, rule)]


def is_usable(graph: Graph, op: Op, rule: TilingRule) -> bool:
    """Whether the rule suits the types and the shardings of the operation's values."""
    sliced = (value for value, axis in rule.reads(op) if axis is not None)
    for value in (*sliced, *(output for output in op.outputs if output in graph.read_values)):
        aval = graph.avals[value]
        is_key = hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
        # An `associative_scan` slices and joins empty arrays on its way.
        may_be_empty = op.name in _WITH_EMPTY_ARRAYS and rule.length
        if not (graph.can_offload(value) or is_key) or not (aval.size or may_be_empty):
            return False
    return not (graph.mesh and _crosses_shards(graph, op, rule))


def has_rule(op: Op) -> bool:
    return not op.equation or op.name in ELEMENTWISE or op.name in _RULES


def all_rules(graph: Graph, op: Op) -> Iterator[TilingRule]:
    """The operation's rules, whatever its types and shardings."""
    if not op.equation or op.name in ELEMENTWISE:
        operands = list(map(graph.aval_of, op.operands))
        yield from _elementwise(operands, graph.avals[op.outputs[0]].shape)
    elif rules_of := _RULES.get(op.name):
        yield from rules_of(call_of(graph, op))


def call_of(graph: Graph, op: Op) -> Call:
    assert op.equation
    operands, outputs = list(map(graph.aval_of, op.operands)), list(map(graph.aval_of, op.outputs))
    call = Call(op.equation, operands, outputs)
    call.known = [_constant_integer(graph, operand) for operand in op.operands]
    return call


def _crosses_shards(graph: Graph, op: Op, rule: TilingRule) -> bool:
    """Whether a tiled axis is sharded. XLA would gather the whole array to take such a tile."""
    return any(
        axis is not None and graph.shape_on_device(value)[axis] < graph.avals[value].shape[axis]
        for value, axis in (*rule.reads(op), *rule.writes(op))
    )


def _constant_integer(graph: Graph, operand: Operand) -> int | None:
    array = graph.constants.get(operand) if isinstance(operand, Value) else operand.val
    is_known = isinstance(array, int | np.ndarray | np.generic) and np.ndim(array) == 0
    return int(array) if is_known and np.asarray(array).dtype.kind in "iu" else None  # type: ignore[arg-type]


def _elementwise(operands: list[Any], shape: tuple[int, ...]) -> Iterator[TilingRule]:
    for axis, length in enumerate(shape):
        axes = tuple(axis if x.shape[axis : axis + 1] == (length,) else None for x in operands)
        if axis in axes:
            yield TilingRule(length, axes, (axis,), None)


def _other_axes(name: str, call: Call) -> Iterator[TilingRule]:
    """Tiles an operation that works along the axes in parameter `name`, along any other axis."""
    worked_along = np.atleast_1d(call.parameters[name]) % max(1, len(call.shape))
    for axis, length in enumerate(call.shape):
        if axis not in worked_along:
            axes = (axis,) * len(call.operands), (axis,) * len(call.outputs)
            yield TilingRule(length, *axes, call.unchanged)


def _dropping(name: str, call: Call) -> Iterator[TilingRule]:
    """Tiles an operation whose outputs lack the axes in parameter `name`, along those it keeps."""
    gone = np.atleast_1d(call.parameters[name])
    kept = [axis for axis in range(call.operands[0].ndim) if axis not in gone]
    for axis, source in enumerate(kept):
        yield TilingRule(call.shape[axis], (source,), (axis,) * len(call.outputs), call.unchanged)


def _general_reduction(call: Call) -> Iterator[TilingRule]:
    """`lax.reduce`, whose arrays are followed by their initial values."""
    for rule in _dropping("dimensions", call):
        count = len(call.outputs)
        yield replace(rule, operands=rule.operands * count + (None,) * count)


def _all_alike(call: Call) -> Iterator[TilingRule]:
    """Elementwise, with any number of outputs."""
    if len({output.shape for output in call.outputs}) == 1:
        for rule in _elementwise(call.operands, call.shape):
            yield replace(rule, outputs=rule.outputs * len(call.outputs), run=call.unchanged)


def _reduction(fold: Callable[..., Any], call: Call) -> Iterator[TilingRule]:
    yield from _dropping("axes", call)
    run = partial(partial_result, call) if fold in (lax.add, lax.mul) else call.unchanged
    for axis in call.parameters["axes"]:
        yield TilingRule(call.operands[0].shape[axis], (axis,), (None,), run, fold=fold)


def _index_of_extreme(call: Call) -> Iterator[TilingRule]:
    """Along the reduced axis, the total is the best value so far and its index, as integers."""
    yield from _dropping("axes", call)
    (axis,), (x,), index_type = call.parameters["axes"], call.operands, call.outputs[0].dtype
    bits = 8 * max(4, x.dtype.itemsize, index_type.itemsize)
    integer = np.dtype(f"uint{bits}")
    if jax.dtypes.issubdtype(x.dtype, np.floating):
        wide = np.dtype(f"float{bits}")
    elif jax.dtypes.issubdtype(x.dtype, np.signedinteger):
        wide = np.dtype(f"int{bits}")
    else:
        wide = integer
    is_max = call.parameters.get("is_max", call.name == "argmax")
    extreme = lax.reduce_max if is_max else lax.reduce_min

    def run(static: Any, start: Any, x: Any) -> Any:
        with _jax.x64_if_needed([integer]):
            best = lax.bitcast_convert_type(extreme(x.astype(wide), (axis,)), integer)
            index = lax.add(call.bind(x).astype(integer), start.astype(integer))
            return lax.concatenate([lax.expand_dims(part, (0,)) for part in (best, index)], 0)

    def fold(total: Any, in_tile: Any) -> Any:
        with _jax.x64_if_needed([integer]):
            both = lax.concatenate([lax.slice_in_dim(part, 0, 1) for part in (total, in_tile)], 0)
            is_better = call.bind(lax.bitcast_convert_type(both, wide), axes=(0,)).astype(bool)
            return lax.select(lax.broadcast(is_better, (2,)), in_tile, total)

    def finish(total: Any) -> Any:
        with _jax.x64_if_needed([integer]):
            return lax.index_in_dim(total, 1, keepdims=False).astype(index_type)

    yield TilingRule(
        x.shape[axis], (axis,), (None,), run, fold=fold, reads_start=True, finish=finish
    )


def _transpose(call: Call) -> Iterator[TilingRule]:
    for axis, source in enumerate(call.parameters["permutation"]):
        yield TilingRule(call.shape[axis], (source,), (axis,), call.unchanged)


def _tile(call: Call) -> Iterator[TilingRule]:
    for axis, repeats in enumerate(call.parameters["reps"]):
        if repeats == 1:
            yield TilingRule(call.shape[axis], (axis,), (axis,), call.unchanged)


def _broadcast(call: Call) -> Iterator[TilingRule]:
    places = enumerate(call.parameters["broadcast_dimensions"])
    sources = {axis: n for n, axis in places if call.operands[0].shape[n] == call.shape[axis]}
    for axis, length in enumerate(call.shape):
        yield TilingRule(length, (sources.get(axis),), (axis,), call.resizing("shape", axis))


def _iota(call: Call) -> Iterator[TilingRule]:
    def counted_on(axis: int, length: int, start: jax.Array) -> jax.Array:
        counts = lax.broadcasted_iota(start.dtype, with_item(call.shape, axis, length), axis)
        return lax.add(counts, start).astype(call.outputs[0].dtype)

    for axis, length in enumerate(call.shape):
        counts_along = axis == call.parameters["dimension"]
        run = partial(counted_on, axis) if counts_along else call.resizing("shape", axis)
        yield TilingRule(length, (), (axis,), run, reads_start=counts_along)


def _reshape(call: Call) -> Iterator[TilingRule]:
    """Two axes go together if there are as many elements before the one as before the other."""
    old, new = call.operands[0].shape, call.shape
    if call.parameters["dimensions"] is not None:
        return

    def halo(source: int, axis: int, span: range) -> Tile:
        groups = math.gcd(old[source], new[axis])
        old_rows, new_rows = old[source] // groups, new[axis] // groups
        first, stop = span.start // new_rows, -(-span.stop // new_rows)
        static = (stop - first) * new_rows, span.start - first * new_rows, len(span)
        return Tile((range(first * old_rows, stop * old_rows),), static)

    def run(axis: int, static: tuple[int, int, int], _: Any, x: jax.Array) -> jax.Array:
        rows, skipped, length = static
        covering = lax.reshape(x, with_item(new, axis, rows))
        return (
            lax.slice_in_dim(covering, skipped, skipped + length, axis=axis)
            if rows > length
            else covering
        )

    sources = {math.prod(old[:source]): source for source, size in enumerate(old) if size > 1}
    for axis, length in enumerate(new):
        source = sources.get(math.prod(new[:axis]))
        if source is not None and math.gcd(old[source], length) > 1:
            yield TilingRule(
                length, (source,), (axis,), partial(run, axis), partial(halo, source, axis)
            )


def _concatenate(call: Call) -> Iterator[TilingRule]:
    joined = call.parameters["dimension"]
    ends = np.cumsum([0, *(x.shape[joined] for x in call.operands)]).tolist()

    def halo(span: range) -> Tile:
        spans = (
            range(max(span.start, start) - start, min(span.stop, stop) - start)
            for start, stop in pairwise(ends)
        )
        return Tile(tuple(spans), None)

    yield from _other_axes("dimension", call)
    yield TilingRule(
        call.shape[joined], (joined,) * len(call.operands), (joined,), call.unchanged, halo
    )


def _stack(call: Call) -> Iterator[TilingRule]:
    stacked = call.parameters["axis"]
    for axis, length in enumerate(call.shape):
        if axis != stacked:
            sources = (axis - (axis > stacked),) * len(call.operands)
            yield TilingRule(length, sources, (axis,), call.unchanged)


def _product(call: Call) -> Iterator[TilingRule]:
    summed, batched = call.parameters["dimension_numbers"]
    left, right = (
        [axis for axis in range(x.ndim) if axis not in (*summed[side], *batched[side])]
        for side, x in enumerate(call.operands)
    )
    sources = [*zip(*batched, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    for axis, pair in enumerate(sources):
        yield TilingRule(call.shape[axis], pair, (axis,), call.unchanged)

    run = partial(partial_result, call)
    for pair in zip(*summed, strict=True) if call.outputs[0].dtype != np.bool else ():
        yield TilingRule(call.operands[0].shape[pair[0]], pair, (None,), run, fold=lax.add)


_RULES: dict[str, Callable[[Call], Iterator[TilingRule]]] = {
    **{name: partial(_reduction, fold) for name, fold in _FOLDS.items()},
    **dict.fromkeys(
        ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"),
        partial(_other_axes, "axis"),
    ),
    **dict.fromkeys(("argmax", "argmin", "index_of_extreme"), _index_of_extreme),
    "sort": partial(_other_axes, "dimension"),
    "rev": partial(_other_axes, "dimensions"),
    "squeeze": partial(_dropping, "dimensions"),
    "unstack": partial(_dropping, "axis"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _product,
    "iota": _iota,
    "random_bits": random.random_bits,
    **dict.fromkeys(random.FOR_EACH_KEY, random.each_key),
    **dict.fromkeys(("threefry2x32", "threefry4x32", "philox2x32", "philox4x32"), _all_alike),
    "optimization_barrier": _all_alike,
    "reduce": _general_reduction,
    "approx_top_k": partial(_other_axes, "reduction_dimension"),
    **{name: partial(linalg.leading_axes, rank) for name, rank in linalg.CORE_RANKS.items()},
    "fft": linalg.fft,
    "ormqr": partial(linalg.applied_to_vectors, "left"),
    "ragged_dot_general": linalg.ragged_product,
    "triangular_solve": partial(linalg.applied_to_vectors, "left_side"),
    "tridiagonal_solve": linalg.tridiagonal_solve,
    "dot_product_attention_bwd_wrapper": kernels.attention,
    "dot_product_attention_fwd_wrapper": kernels.attention,
    "ffi_call": kernels.foreign_call,
    "pallas_call": kernels.pallas_call,
    "pure_callback": kernels.foreign_call,
    **dict.fromkeys(
        ("reduce_window", "select_and_gather_add", "select_and_scatter"), windowed.beside_windows
    ),
    "reshape": _reshape,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    CONVOLUTION: windowed.convolution,
    **dict.fromkeys(
        ("reduce_window_max", "reduce_window_min", "reduce_window_sum"), windowed.pooling
    ),
    "max_pool_choice": windowed.pooling,
    "max_pool_spread": windowed.pooling_spread,
    "select_and_scatter_add": windowed.pooling_gradient,
    "pad": windowed.pad,
    "slice": indexed.static_slice,
    "dynamic_slice": indexed.dynamic_slice,
    "dynamic_update_slice": indexed.dynamic_update_slice,
    "gather": indexed.gather,
    **dict.fromkeys(
        ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"),
        indexed.scatter,
    ),
}
