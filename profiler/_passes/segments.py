"""Cuts a schedule into segments, inside which XLA fuses and orders as it likes.

Each cut is a barrier, which prevents fusion, so segments are as long as the memory allows.
"""

from .._ir import CHEAP, CONVOLUTION, Candidate, Group, Value

_MOST_EXCESS = 1.1
"""A barrier splits a fusable kernel only if the worst order takes so many times the free bytes."""
_SHARES_FOR_KERNELS, _USUAL_KERNEL_BYTES = (0.01, 0.03), 4 << 20
"""The least and most share of the free bytes for XLA's transposed copies of convolution kernels."""


def segments_of(candidate: Candidate) -> list[range]:
    """Ranges of positions in the schedule. Each holds only groups, or only copies."""
    graph, schedule, profile = candidate.graph, candidate.schedule, candidate.profile.tolist()
    starts: list[int] = []
    touched: set[Value] = set()
    worst = 0  # the most bytes that any order of the segment could hold
    for position, action in enumerate(schedule):
        is_new = not starts or type(action) is not type(schedule[position - 1])
        if isinstance(action, Group):
            made = sum(graph.new_bytes[v] for v in action.writes if not graph.is_small(v))
            worst = max(worst + made, profile[position])
            may_fuse = action.ops[-1].name in CHEAP or not made
            is_new |= worst > candidate.free_bytes * (_MOST_EXCESS if may_fuse else 1) and made > 0
            # A value has one name in a segment, and XLA would merge two runs of one group.
            is_new |= not touched.isdisjoint(action.writes)
            # No barrier can wait for an effect, but one can for its operands.
            is_new |= action.ops[-1].has_effects and not touched.isdisjoint(action.reads)
        if is_new:
            starts.append(position)
            touched, worst = set(), profile[position]
        touched.update(action.reads, action.writes)
    return list(map(range, starts, [*starts[1:], len(schedule)]))


def small_kernels(candidate: Candidate) -> list[Value]:
    """The convolution kernels among the arguments that bypass the barriers. XLA then transposes
    each once, and keeps that copy for the gradient. Behind barriers, it would transpose them for
    each use, and couldn't update them in place."""
    least, most = (share * candidate.free_bytes for share in _SHARES_FOR_KERNELS)
    graph, left = candidate.graph, min(max(least, _USUAL_KERNEL_BYTES), most)
    kernels = {value for op in graph.ops if op.name == CONVOLUTION for value in op.inputs[1:]}
    arguments = [value for value in graph.arguments if value in kernels and value in graph.given]
    chosen = []
    for value in sorted(arguments, key=graph.sizes.__getitem__):
        left -= graph.sizes[value]
        if left >= 0:
            chosen.append(value)
    return chosen


def rows_of(candidate: Candidate) -> list[range]:
    """The rows in which a report shows the plan: one for each segment of groups, and each copy."""
    rows = []
    for segment in segments_of(candidate):
        if isinstance(candidate.schedule[segment.start], Group):
            rows.append(segment)
        else:
            rows += [range(position, position + 1) for position in segment]
    return rows
