"""The time and the workspace of each fusion group, from shapes alone."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

from .._ir import (
    CONVOLUTION,
    LIBRARY_CALLS,
    TRANSFER,
    Candidate,
    Costs,
    Graph,
    Group,
    Hardware,
    Move,
    Op,
    Operand,
    Value,
    carry_of,
    fuses_operands,
    iterations_of,
    work_of,
)

_LEAST_FEATURES = 16
"""cuDNN pads a convolution's input to about this many features."""
_FREE = ("optimization_barrier", TRANSFER)


def estimate_costs(
    graph: Graph,
    groups: Sequence[Group],
    hardware: Hardware,
    bodies: Mapping[Op, Sequence[Candidate]],
) -> Costs:
    """A roofline estimate. A workspace is negative where an output overwrites an operand."""
    readers = Counter(value for group in groups for value in group.reads)
    readers.update(graph.results)
    seconds, workspaces = {}, {}
    for group in groups:
        op = group.ops[-1]
        workspaces[group] = intermediate_bytes(graph, group, hardware)
        workspaces[group] -= _overwritten_bytes(graph, group, readers)
        if group.main.name == "dot_general":
            workspaces[group] += hardware.product_workspace_bytes
        if op in bodies:
            workspaces[group] += _body_bytes(graph, op, bodies[op])
            seconds[group] = graph.share_on_device(op) * _loop_seconds(op, bodies[op], hardware)
        elif op.name in _FREE:
            seconds[group] = 0
        else:
            seconds[group] = _kernel_seconds(graph, group, hardware)
        seconds[group] += hardware.kernel_seconds
    return Costs(hardware, seconds, workspaces)


def least_bytes_of(graph: Graph, group: Group, ignored: Container[Value] = ()) -> int:
    """The least that a group holds while it runs: what it writes, and reads without overwriting."""
    overwritten = [x for x, _ in overwritten_by_outputs(group.ops[-1]) if isinstance(x, Value)]
    held = (*group.writes, *(value for value in group.reads if value not in overwritten))
    return sum(graph.new_bytes[value] for value in held if value not in ignored)


def intermediate_bytes(graph: Graph, group: Group, hardware: Hardware) -> int:
    """What a group stores only while it runs: operands that XLA can't fuse, and unread outputs."""
    op = group.ops[-1]
    if group.main is not op and group.main.name in LIBRARY_CALLS:
        # A tile's share of a total. Behind a barrier, XLA stores it, and adds it out of place.
        return graph.bytes_of(group.main.outputs)
    if op.name in LIBRARY_CALLS or fuses_operands(op, hardware.fuses_reductions):
        return 0
    stored = {*op.inputs, *op.outputs}.difference(group.reads, group.writes)
    if op.name == "scan":
        # XLA drops the stacks that nothing reads.
        stored.difference_update(op.outputs[len(carry_of(op)) :])
    for operand, output in overwritten_by_outputs(op):
        if isinstance(operand, Value):
            stored.discard(operand)
        # A loop that reads a donated argument can't write to its memory meanwhile.
        if graph.in_place.get(output, operand) != operand and graph.in_place[output] in op.inputs:
            stored.add(output)
    return graph.bytes_of(stored)


def _overwritten_bytes(graph: Graph, group: Group, readers: Mapping[Value, int]) -> int:
    op, size = group.ops[-1], 0
    for operand, output in overwritten_by_outputs(op):
        if isinstance(operand, Value) and operand in group.reads and readers[operand] == 1:
            size += min(graph.new_bytes[operand], graph.new_bytes[output])
    return size


def overwritten_by_outputs(op: Op) -> list[tuple[Operand, Value]]:
    """The operands that XLA overwrites with an output, if nothing else needs them."""
    if op.name in _FREE:
        return list(zip(op.operands, op.outputs, strict=False))
    if op.name == "dynamic_update_slice" or op.name.startswith("scatter"):
        return [(op.operands[0], op.outputs[0])]
    return list(zip(carry_of(op), op.outputs, strict=False)) if op.equation else []


def _body_bytes(graph: Graph, op: Op, bodies: Sequence[Candidate]) -> int:
    """What a loop or a branch needs beside its operands and outputs."""
    size = int(graph.share_on_device(op) * max(body.peak_bytes for body in bodies))
    if op.name == "cond":
        # A branch makes its results in the outputs' own blocks.
        size -= graph.bytes_of(op.outputs)
    size = max(0, size)
    if op.name == "while":
        predicate = bodies[1].graph
        if predicate.avals[predicate.results[0]].ndim:
            # With a predicate for each row, XLA selects between the old carry and the new.
            size += graph.bytes_of(op.outputs)
    if any(body.convolves for body in bodies):
        # XLA copies stacked kernels to the convolutions' layout before the loop.
        size += graph.bytes_of(graph.given.intersection(op.inputs))
    return size


def _kernel_seconds(graph: Graph, group: Group, hardware: Hardware) -> float:
    op = group.ops[-1]
    moved = graph.bytes_of(group.writes)
    for value in group.reads:
        # A slice reads only its own part.
        readers = [reader for reader in group.ops if value in reader.inputs]
        is_sliced = all(reader.name in ("dynamic_slice", "slice") for reader in readers)
        parts = sum(graph.bytes_of(reader.outputs) for reader in readers)
        moved += min(parts, graph.sizes[value]) if is_sliced else graph.sizes[value]
    if op.name == "dynamic_update_slice":
        moved = 2 * graph.bytes_of(op.inputs[1:])
    if group.main is not op and group.main.name in LIBRARY_CALLS:
        moved += 2 * graph.bytes_of(group.main.outputs)
    flops = work_of(graph, group)[0]
    if any(graph.aval_of(x).dtype.itemsize <= 2 for x in _factors(group)):
        flops /= hardware.narrow_speedup
    flops *= _padding(group.main)
    return moved / hardware.bytes_per_second + flops / hardware.flops_per_second


def _padding(op: Op) -> float:
    """How many times as long a convolution takes for having few features, as an image has."""
    if not op.equation or op.name != CONVOLUTION:
        return 1
    kernel, axes = op.equation.invars[1].aval.shape, op.equation.params["dimension_numbers"]  # type: ignore[attr-defined]
    is_grouped = op.equation.params["feature_group_count"] > 1
    features = _LEAST_FEATURES if is_grouped else kernel[axes.rhs_spec[1]]
    return _LEAST_FEATURES / max(1, min(features, _LEAST_FEATURES))


def _factors(group: Group) -> list[Operand]:
    """The operands of the group's products, convolutions and attention."""
    products = (op for op in group.ops if op.name in LIBRARY_CALLS or "attention" in op.name)
    return [x for op in products for x in op.operands]


def _loop_seconds(op: Op, bodies: Sequence[Candidate], hardware: Hardware) -> float:
    """The time of all iterations. The copies in a body overlap its kernels."""
    assert op.equation
    graph, copied, starts = bodies[0].graph, 0, (Move.OFFLOAD, Move.PREFETCH)
    computing = (max if op.name == "cond" else sum)(body.seconds for body in bodies)
    for inner in graph.ops:
        if inner.equation and inner.name == TRANSFER and inner.equation.params["move"] in starts:
            copied += graph.bytes_of(inner.outputs)
            computing += hardware.launch_seconds
    each = float(hardware.overlapped(computing, copied)) if copied else computing
    return (each + hardware.predicate_seconds * (op.name != "scan")) * iterations_of(op)
