"""Tells the statistics of batch normalisation from other sums over the batch.

They are the one thing that a microbatch may have for itself, as in every pipeline.
"""

from ..._ir import VIEWS, Op, Value
from .flow import Flow
from .scopes import is_cotangent

_CASTS = VIEWS | {"convert_element_type", "stop_gradient"}
_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
_OF_MOMENTS = _CASTS | frozenset(
    "abs add div integer_pow mul neg reduce_sum select_n square sub".split()  # noqa: SIM905
)


def is_batch_norm(flow: Flow, total: Value) -> bool:
    """A mean for each channel, which shifts the examples, or whose root scales them."""
    if not flow.graph.avals[total].ndim or not _is_averaged(flow, total):
        return False
    is_applied = False
    waiting, seen = [(total, False)], set[tuple[Value, bool]]()
    while waiting:
        value, is_root = waiting.pop()
        for op in _forward_readers(flow, value):
            if not flow.reads_examples(op):
                made = {(v, is_root or op.name in _ROOTS) for v in op.outputs if v in flow.fed_back}
                waiting += made - seen
                seen |= made
            elif is_root:
                is_applied = True
            elif op.name in ("add", "sub"):
                is_applied = is_applied or _goes_on(flow, op.outputs[0])
            else:
                return False
    return is_applied


def _is_averaged(flow: Flow, total: Value) -> bool:
    for op in _forward_readers(flow, total):
        if op.name in _CASTS:
            if not _is_averaged(flow, op.outputs[0]):
                return False
        elif op.name != "mul" and (op.name != "div" or op.operands[0] != total):
            return False
    return True


def _goes_on(flow: Flow, centred: Value) -> bool:
    """Whether the network reads a centred value. One that ends in a variance is only a metric."""
    waiting, seen = [centred], set[Op]()
    while waiting:
        for op in set(_forward_readers(flow, waiting.pop())) - seen:
            seen.add(op)
            if op in flow.tilings and not any(flow.tilings[op].outputs):
                if not flow.fed_back.isdisjoint(op.outputs):
                    return True
            elif op.name not in _OF_MOMENTS or _scales_channels(flow, op):
                return True
            else:
                waiting += op.outputs
    return False


def _scales_channels(flow: Flow, op: Op) -> bool:
    factors = (value for value in op.inputs if value not in flow.axes)
    return op.name in ("mul", "div") and any(flow.graph.avals[value].ndim for value in factors)


def _forward_readers(flow: Flow, value: Value) -> list[Op]:
    return [op for op in flow.readers[value] if not is_cotangent(op)]
