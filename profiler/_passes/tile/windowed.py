"""The tiling rules of operations that slide a window.

Along a spatial axis, a tile reads a halo beyond its own rows, and has padding of its own: the
operation's at the ends of the axis, and none between.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from jax import lax

from .accumulators import partial_result, unrounded
from .rule import Call, Tile, TilingRule, with_item

_Padding = tuple[int, int]


def _covering(first: int, last: int, size: int, dilation: int = 1) -> tuple[range, _Padding]:
    """The rows that lie from `first` to `last` of a dilated axis, and the padding that gives
    exactly that range."""
    start = min(max(0, -(-first // dilation)), size - 1)
    stop = min(max(start + 1, last // dilation + 1), size)
    return range(start, stop), (start * dilation - first, last - (stop - 1) * dilation)


def _repadded(call: Call, place: int, padding: _Padding, _: Any, *operands: Any) -> Any:
    return call.bind(*operands, padding=with_item(call.parameters["padding"], place, padding))


def convolution(call: Call) -> Iterator[TilingRule]:
    parameters, (image, kernel) = call.parameters, (x.shape for x in call.operands)
    of_image, of_kernel, of_output = parameters["dimension_numbers"]
    has_groups = parameters["feature_group_count"] > 1 or parameters["batch_group_count"] > 1

    def input_rows(place: int, outputs: range, taps: range) -> tuple[range, _Padding]:
        stride, spacing = parameters["window_strides"][place], parameters["rhs_dilation"][place]
        low = parameters["padding"][place][0]
        first, last = (outputs[end] * stride + taps[end] * spacing - low for end in (0, -1))
        return _covering(first, last, image[of_image[place + 2]], parameters["lhs_dilation"][place])

    def of_outputs(place: int, span: range) -> Tile:
        rows, padding = input_rows(place, span, range(kernel[of_kernel[place + 2]]))
        return Tile((rows, span), padding)

    def of_taps(place: int, span: range) -> Tile:
        rows, padding = input_rows(place, range(call.shape[of_output[place + 2]]), span)
        return Tile((rows, span), padding)

    def sum_over_taps(place: int, padding: _Padding, _: Any, *operands: Any) -> Any:
        return unrounded(call, *operands, padding=with_item(parameters["padding"], place, padding))

    has_sums = call.outputs[0].dtype != bool
    if parameters["batch_group_count"] == 1:
        yield TilingRule(image[of_image[0]], (of_image[0], None), (of_output[0],), call.unchanged)
    if parameters["feature_group_count"] == 1 and has_sums:
        # In the gradient of a kernel, this is the batch.
        pair = of_image[1], of_kernel[1]
        yield TilingRule(image[pair[0]], pair, (None,), partial(partial_result, call), fold=lax.add)
    for place, (row, tap, axis) in enumerate(
        zip(of_image[2:], of_kernel[2:], of_output[2:], strict=True)
    ):
        run = partial(_repadded, call, place)
        yield TilingRule(call.shape[axis], (row, None), (axis,), run, partial(of_outputs, place))
        # In the gradient of a kernel, the taps are the pixels of the output's gradient.
        if kernel[tap] > call.shape[axis] and has_sums:
            run_taps = partial(sum_over_taps, place)
            yield TilingRule(
                kernel[tap], (row, tap), (None,), run_taps, partial(of_taps, place), lax.add
            )
    if not has_groups:
        yield TilingRule(
            kernel[of_kernel[0]], (None, of_kernel[0]), (of_output[1],), call.unchanged
        )


def pooling(call: Call) -> Iterator[TilingRule]:
    parameters, shape = call.parameters, call.operands[0].shape
    ones = (1,) * len(shape)

    def halo(axis: int, span: range) -> Tile:
        stride, low = parameters["window_strides"][axis], parameters["padding"][axis][0]
        spacing = parameters.get("window_dilation", ones)[axis]
        first = span[0] * stride - low
        last = span[-1] * stride + (parameters["window_dimensions"][axis] - 1) * spacing - low
        dilation = parameters.get("base_dilation", ones)[axis]
        rows, padding = _covering(first, last, shape[axis], dilation)
        return Tile((rows,), padding)

    for axis, length in enumerate(call.shape):
        yield TilingRule(
            length, (axis,), (axis,), partial(_repadded, call, axis), partial(halo, axis)
        )


def pooling_spread(call: Call) -> Iterator[TilingRule]:
    parameters, pooled = call.parameters, call.operands[0].shape

    def halo(axis: int, span: range) -> Tile:
        stride, low = parameters["window_strides"][axis], parameters["padding"][axis][0]
        back = max(stride, parameters["window_dimensions"][axis]) - 1
        windows, _ = _covering(span[0] + low - back, span[-1] + low, pooled[axis], stride)
        return Tile((windows, windows), (len(span), span[0] + low - windows[0] * stride))

    def run(axis: int, static: tuple[int, int], _: Any, *operands: Any) -> Any:
        padding = with_item(parameters["padding"], axis, (static[1], 0))
        return call.bind(*operands, shape=with_item(call.shape, axis, static[0]), padding=padding)

    for axis, length in enumerate(call.shape):
        yield TilingRule(length, (axis, axis), (axis,), partial(run, axis), partial(halo, axis))


def pooling_gradient(call: Call) -> Iterator[TilingRule]:
    """Tiles the pooling gradients that `_ir/rewrites.py` leaves to XLA, outside their windows."""
    names = ("window_dimensions", "window_strides", "padding")
    for axis, length in enumerate(call.shape):
        if tuple(call.parameters[name][axis] for name in names) == (1, 1, (0, 0)):
            yield TilingRule(length, (axis, axis), (axis,), call.unchanged)


def beside_windows(call: Call) -> Iterator[TilingRule]:
    """Tiles the axes that the window, its stride and its padding leave alone."""
    names = "window_dimensions", "window_strides", "base_dilation"
    for axis, length in enumerate(call.shape):
        sizes = [call.parameters[name][axis] for name in names if name in call.parameters]
        if set(sizes) == {1} and not any(call.parameters["padding"][axis]):
            reads = tuple(axis if x.ndim else None for x in call.operands)
            yield TilingRule(length, reads, (axis,) * len(call.outputs), call.unchanged)


def pad(call: Call) -> Iterator[TilingRule]:
    edges, shape = call.parameters["padding_config"], call.operands[0].shape

    def halo(axis: int, span: range) -> Tile:
        low, _, between = map(int, edges[axis])
        rows, padding = _covering(span[0] - low, span[-1] - low, shape[axis], between + 1)
        return Tile((rows, span), (*padding, between))

    def run(axis: int, padding: tuple[int, int, int], _: Any, *operands: Any) -> Any:
        return call.bind(*operands, padding_config=with_item(edges, axis, padding))

    for axis, length in enumerate(call.shape):
        yield TilingRule(length, (axis, None), (axis,), partial(run, axis), partial(halo, axis))
