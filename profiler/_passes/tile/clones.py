"""Gives a reader of a large value its own copy of the operations that make it.

A value has one tiled axis. A matrix of costs that is reduced along its rows, and then along its
columns, takes fewer passes if each reduction has a matrix of its own. One that is added to its
transpose can be tiled in no other way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..._ir import CHEAP, LOOPS, Builder, Graph, Op, Saving, Value, once_per_graph
from .axes import Cuts, cuts_of_intermediates

_LONGEST_CHAIN = 40

_Clones = dict[Op, dict[Value, list[Op]]]
"""For some operands of a reader, the operations that make them again."""


@once_per_graph
def with_clones(graph: Graph, most_bytes: int) -> Graph:
    """Clones the large values that have several readers, where a chain of large values begins."""
    readers = _count_readers(graph.ops)
    chains: dict[Value, list[Op]] = {}
    seen, clones = set[Value](), _Clones()
    for op in graph.ops:
        large = [v for v in dict.fromkeys(op.inputs) if graph.sizes[v] > most_bytes]
        if again := sorted(seen.intersection(large)):
            clones[op] = {value: chains[value] for value in again}
        seen.update(value for value in large if value in chains)
        is_first = all(value in chains and readers[value] == 1 for value in large)
        if is_first and _is_plain(op) and graph.bytes_of(op.outputs) > most_bytes:
            chains[op.outputs[0]] = [*(maker for value in large for maker in chains[value]), op]
    return _cloned(graph, clones)


@once_per_graph
def with_crosswise_clones(graph: Graph, most_bytes: int) -> Graph:
    """Clones a large value for each reader that tiles it along another axis than its maker does,
    and so would leave it whole."""
    cuts, readers = cuts_of_intermediates(graph, most_bytes, 1, False), _count_readers(graph.ops)
    if not (whole := _left_whole(graph, cuts, most_bytes)):
        return graph
    clones: _Clones = defaultdict(dict)
    for op in graph.ops:
        for value in sorted(whole.intersection(op.inputs)) if op.name not in LOOPS else ():
            if _is_read_as_made(cuts, graph.makers[value], op, value):
                continue
            chain = _chain_to(graph, value, most_bytes)
            # A chain that nothing else reads would only be cut in the same way again.
            in_chain = _count_readers(chain) + Counter([value])
            if any(in_chain[v] < readers[v] for made in chain for v in made.outputs):
                clones[op][value] = chain
    if (cloned := _cloned(graph, clones)) is graph:
        return graph
    left = _left_whole(cloned, cuts_of_intermediates(cloned, most_bytes, 1, False), most_bytes)
    return cloned if cloned.bytes_of(left) < graph.bytes_of(whole) else graph


def _is_read_as_made(cuts: Cuts, maker: Op, reader: Op, value: Value) -> bool:
    if maker not in cuts.ops or reader not in cuts.ops:
        return False
    axis = dict(cuts.ops[maker].rule.writes(maker))[value]
    return (value, axis) in cuts.ops[reader].rule.reads(reader)


def _left_whole(graph: Graph, cuts: Cuts, most_bytes: int) -> set[Value]:
    made = (v for v, op in graph.makers.items() if v in cuts.whole or op not in cuts.ops)
    return {value for value in made if graph.sizes[value] > most_bytes}.difference(graph.results)


def _chain_to(graph: Graph, value: Value, most_bytes: int) -> list[Op]:
    """The operations that make the value from small values and arguments. Empty if they are too
    many, or can't run again."""
    chain, waiting = set[Op](), [value]
    while waiting:
        value = waiting.pop()
        op = graph.makers.get(value)
        if op and op not in chain and graph.sizes[value] > most_bytes:
            if not _is_plain(op) or len(chain) == _LONGEST_CHAIN:
                return []
            chain.add(op)
            waiting += op.inputs
    return [op for op in graph.ops if op in chain]


def _count_readers(ops: Iterable[Op]) -> Counter[Value]:
    return Counter(value for op in ops for value in set(op.inputs))


def _is_plain(op: Op) -> bool:
    return len(op.outputs) == 1 and op.is_repeatable and op.name not in LOOPS


def _cloned(graph: Graph, clones: _Clones) -> Graph:
    if graph.mesh or not clones:
        return graph
    builder, savings = Builder(graph), list(graph.savings)
    for op in graph.ops:
        operands = {}
        for value, chain in clones.get(op, {}).items():
            renamed: dict[Value, Value] = {}
            for original in chain:
                renamed[original.outputs[0]] = builder.new_value(graph.avals[original.outputs[0]])
                builder.ops.append(_renamed(original, renamed))
                savings.append(Saving("recompute", 0, original, int(original.name not in CHEAP)))
            operands[value] = renamed[value]
        builder.ops.append(_renamed(op, operands) if operands else op)
    return builder.finish(replace(graph, savings=tuple(savings)))


def _renamed(op: Op, names: dict[Value, Value]) -> Op:
    operands = (names.get(x, x) if isinstance(x, Value) else x for x in op.operands)
    return replace(op, operands=tuple(operands), outputs=tuple(names.get(v, v) for v in op.outputs))
