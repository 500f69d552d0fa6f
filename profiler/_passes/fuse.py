"""Operator fusion: chooses the values that are materialised, and forms a group for each.

Autodiff saves twice the bytes that XLA keeps, because XLA redoes elementwise work inside the
kernel that needs it. So only some values are materialised in memory. Every other value is
cheap, and is made again inside each group that uses it.
"""

import math
from collections import Counter, defaultdict
from itertools import accumulate

from .._ir import (
    CHEAP,
    CONVOLUTION,
    LIBRARY_CALLS,
    VIEWS,
    Graph,
    Group,
    Op,
    Value,
    make_group,
    once_per_graph,
    with_copied_results,
)

_LONGEST_REDONE_CHAIN = 32
_LONGEST_KERNEL = 128
_MOST_FUSED_INPUTS = 8
# A value is materialised if keeping its inputs would take over so many times its own bytes.
_MOST_HELD_PER_BYTE = 1.5


@once_per_graph
def fusion_groups(graph: Graph) -> tuple[Graph, list[Group]]:
    """Returns the graph too, which gains a copy for each result that is made too early to overwrite
    its donated argument."""
    fixed = {*graph.given, *graph.results, *graph.totals, *_library_operands(graph)}
    fixed.update(value for op in graph.ops if op.has_effects for value in op.inputs)
    materialised = _choose_materialised(graph, fixed) - (_partial_sums(graph) - fixed)
    materialised -= _inside_one_kernel(_groups(graph, materialised), fixed)
    groups = _groups(graph, materialised)
    early = _too_early_to_overwrite(graph, groups)
    if early:
        graph = with_copied_results(graph, early)
        groups = _groups(graph, materialised | set(graph.results))
    return graph, groups


def _choose_materialised(graph: Graph, fixed: set[Value]) -> set[Value]:
    uses: dict[Value, list[int]] = defaultdict(list)
    for position, op in enumerate(graph.ops):
        for value in set(op.inputs):
            uses[value].append(position)
    opaque_up_to = list(accumulate(op.name not in CHEAP for op in graph.ops))

    materialised = set(fixed)
    sources: dict[Value, set[Value]] = {}
    chains: dict[Value, set[Op]] = {}
    for position, op in enumerate(graph.ops):
        if (
            op.name not in CHEAP
            or op.outputs[0] in materialised
            or len(op.inputs) > _MOST_FUSED_INPUTS
        ):
            materialised.update(value for value in op.outputs if value in uses)
            continue
        (value,) = op.outputs
        made_from = set().union(*(sources.get(operand, {operand}) for operand in op.inputs))
        chain = {op}.union(*(chains.get(operand, ()) for operand in op.inputs))
        last_use = uses[value][-1]
        outlives_its_kernel = (
            len(uses[value]) > 1 or opaque_up_to[last_use - 1] > opaque_up_to[position]
        )
        # A source that is itself in use for most of that time costs nothing to keep.
        held = sum(
            graph.new_bytes[source]
            for source in made_from
            if 2 * uses[source][-1] <= position + last_use
        )
        if len(chain) >= _LONGEST_REDONE_CHAIN or (
            outlives_its_kernel and held > _MOST_HELD_PER_BYTE * graph.sizes[value]
        ):
            materialised.add(value)
        else:
            sources[value], chains[value] = made_from, chain
    return materialised


def _inside_one_kernel(groups: list[Group], fixed: set[Value]) -> set[Value]:
    """The cheap values that only one cheap group reads, and at once. XLA never stores those."""
    readers = Counter(value for group in groups for value in group.reads)
    found: set[Value] = set()
    recent: dict[Value, int] = {}  # each one's chain length, since the last opaque group
    for group in groups:
        last = group.ops[-1]
        if last.name not in CHEAP or len(last.inputs) > _MOST_FUSED_INPUTS:
            recent.clear()
            continue
        length = len(group.ops)
        for value in group.reads:
            if readers[value] == 1 and length + recent.get(value, math.inf) <= _LONGEST_KERNEL:
                found.add(value)
                length += recent[value]
        recent |= {value: length for value in group.writes if value not in fixed}
    return found


def _partial_sums(graph: Graph) -> set[Value]:
    """The tiles' results that are added to a running total at once, which XLA can do in the kernel
    that makes them. A scalar is materialised instead, so that its tile needn't wait for the
    total."""
    pairs = zip(graph.ops, graph.ops[1:], strict=False)
    return {
        op.outputs[0]
        for op, adding in pairs
        if op.name != CONVOLUTION
        and not graph.totals.isdisjoint(adding.outputs)
        and adding.name in CHEAP
        and adding.inputs[-1:] == op.outputs
        and graph.avals[op.outputs[0]].ndim
    }


def _library_operands(graph: Graph) -> set[Value]:
    """The operands of products and convolutions, looking through views."""
    viewed: dict[Value, Value] = {}
    operands: set[Value] = set()
    for op in graph.ops:
        if op.name in VIEWS and op.inputs:
            viewed[op.outputs[0]] = viewed.get(op.inputs[0], op.inputs[0])
        elif op.name in LIBRARY_CALLS:
            operands.update(viewed.get(value, value) for value in op.inputs)
    return operands


def _groups(graph: Graph, materialised: set[Value]) -> list[Group]:
    chains: dict[Value, tuple[Op, ...]] = {}
    groups = []
    for op in graph.ops:
        ops = (*dict.fromkeys(step for value in op.inputs for step in chains.get(value, ())), op)
        writes = [value for value in op.outputs if value in materialised]
        if writes or op.has_effects:
            groups.append(make_group(graph, ops, writes))
        else:
            chains[op.outputs[0]] = ops
    return groups


def _too_early_to_overwrite(graph: Graph, groups: list[Group]) -> list[Value]:
    """The results that can't take their donated argument's memory when they are made."""
    last_read = {value: position for position, group in enumerate(groups) for value in group.reads}
    follows_large: set[Value] = set()
    early = []
    for position, group in enumerate(groups):
        if any(v in follows_large or not graph.is_small(v) for v in group.reads + group.writes):
            follows_large.update(group.writes)
        for value in group.writes:
            # The old value of a counter or a key stays to the end, for recomputations to read.
            if value in graph.aliases and (
                last_read[graph.aliases[value]] > position or value not in follows_large
            ):
                early.append(value)
    return early
