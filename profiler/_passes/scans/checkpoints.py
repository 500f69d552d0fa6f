"""Plans a scan together with the scan of its gradient, and leaves both as loops.

Autodiff has the first stack its residuals for every iteration, and the second read them. Where
those stacks are too large, the first saves less, down to only its carry, and the second computes
the rest again. If even the carries don't fit, they go to the host, or both scans are cut into
chunks. Then only each chunk's first carry is saved, and the chunk is a pair of scans that is
planned in its turn, which gives the nested checkpoints of Griewank's treeverse (1992).
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..._ir import (
    CHEAP,
    Graph,
    Hardware,
    Op,
    Scan,
    Value,
    work,
)

_LEAST_CHUNKS = 3


class ScanPair:
    def __init__(self, graph: Graph, forward: Scan, backward: Scan, stacks: list[Value]) -> None:
        """`stacks` are the residuals: outputs of the first scan that only the second reads."""
        self.forward, self.backward = forward, backward
        self.residuals = {y: forward.ys[y] for y in stacks}
        self.kept = {y: inner for y, inner in forward.ys.items() if y not in self.residuals}
        self.residual_bytes = graph.bytes_of(stacks)
        self._stacked_share = forward.length * graph.share_on_device(forward.op)

    def stack_bytes(self, values: Iterable[Value]) -> int:
        return int(self._stacked_share * self.forward.body.bytes_of(values))

    def recomputation(self, saved: Iterable[Value]) -> list[Op]:
        return self.forward.ops_between(saved, self.residuals.values(), effects=False)

    def read_by_recomputation(self, saved: Iterable[Value]) -> set[Value]:
        ops = self.recomputation(saved)
        needed = {*self.residuals.values(), *(value for op in ops for value in op.inputs)}
        return needed.difference(value for op in ops for value in op.outputs)

    def needed_of(self, saved: Iterable[Value]) -> frozenset[Value]:
        """Those of these values, and of the carry, that the residuals are computed from."""
        scan = self.forward
        return frozenset(
            self.read_by_recomputation(saved).difference(scan.consts, scan.xs, scan.body.constants)
        )


@dataclass(frozen=True)
class Checkpoints:
    """What one pair of scans saves for each iteration, or for each chunk if it has any."""

    pair: ScanPair
    saved: frozenset[Value]
    offloaded: frozenset[Value] = frozenset()
    """Those of the saved values that go to the host."""
    chunk: int = 0


def scan_pairs(graph: Graph) -> list[ScanPair]:
    """No scan is in two."""
    scans = {op: Scan(op) for op in graph.ops if op.name == "scan"}
    scans = {op: s for op, s in scans.items() if s.length > 1 and s.body.holds_only_arrays}
    readers: dict[Value, set[Op]] = defaultdict(set)
    for op in graph.ops if scans else ():
        for value in op.inputs:
            readers[value].add(op)

    pairs = []
    for forward in list(scans.values()):
        stacks: dict[Op, list[Value]] = defaultdict(list)
        for y in forward.ys if forward.op in scans else ():
            if len(readers[y]) == 1 and y not in graph.results and graph.sizes[y]:
                (op,) = readers[y]
                if op in scans and op.inputs.count(y) == list(scans[op].xs.values()).count(y):
                    stacks[op].append(y)
        if stacks:
            op = max(stacks, key=lambda op: graph.bytes_of(stacks[op]))
            pairs.append(ScanPair(graph, scans.pop(forward.op), scans.pop(op), stacks[op]))
    return pairs


def choose_checkpoints(
    pair: ScanPair,
    most_bytes: int,
    hardware: Hardware,
    *,
    recompute: bool,
    nest: bool,
    host_bytes: int,
) -> Checkpoints | None:
    """Aims at stacks of that size. None leaves the pair as it is.

    Args:
        nest: Whether the scans may be cut into chunks.
        host_bytes: What may be offloaded. With any, that is preferred to chunks.
    """
    scan, body = pair.forward, pair.forward.body
    if pair.residual_bytes <= most_bytes:
        return None
    unrepeatable = [value for op in body.ops if not op.is_repeatable for value in op.outputs]
    least = pair.needed_of(unrepeatable if recompute else pair.residuals.values())
    if pair.stack_bytes(least) <= most_bytes:
        return Checkpoints(pair, _with_dearest_values(pair, least, most_bytes, hardware))

    offloaded = frozenset(v for v in least if body.can_offload(v) and not body.is_small(v))
    # The host's blocks are a stack, so they come back in reverse.
    if 0 < pair.stack_bytes(offloaded) <= host_bytes and scan.reverse != pair.backward.reverse:
        return Checkpoints(pair, least, offloaded)
    wanted = (*scan.inner_finals, *pair.residuals.values())
    can_rerun = all(op.is_repeatable for op in scan.ops_between((), wanted, effects=False))
    checkpoints = scan.length * most_bytes // max(1, pair.stack_bytes(scan.inner_carry))
    if recompute and nest and can_rerun and min(scan.length, checkpoints) >= _LEAST_CHUNKS:
        return Checkpoints(pair, frozenset(), chunk=_chunk_length(pair, most_bytes))
    return Checkpoints(pair, least) if pair.stack_bytes(least) < pair.residual_bytes else None


def _with_dearest_values(
    pair: ScanPair, saved: frozenset[Value], most_bytes: int, hardware: Hardware
) -> frozenset[Value]:
    """Also saves what takes longest to compute for its size, while there is memory for it."""
    body, gains = pair.forward.body, {}
    for op in pair.recomputation(saved):
        if op.equation and op.name not in CHEAP:
            flops, moved = work(op.equation)
            size = max(1, body.bytes_of(op.outputs))
            seconds = flops / hardware.flops_per_second + moved / hardware.bytes_per_second
            # A saved value is written to its stack, and read from it.
            gains[op] = seconds / size - 2 / hardware.bytes_per_second
    for op in sorted(gains, key=gains.__getitem__, reverse=True):
        more = pair.needed_of(saved.union(op.outputs))
        if gains[op] > 0 and pair.stack_bytes(more) <= most_bytes:
            saved = more
    return saved


def _chunk_length(pair: ScanPair, most_bytes: int) -> int:
    """The saved carries must fit. Beyond that, they and one chunk's residuals are balanced."""
    length, carries = pair.forward.length, pair.stack_bytes(pair.forward.inner_carry)
    balanced = round(math.sqrt(length * carries / max(1, pair.residual_bytes)))
    chunk = min(-(-length // 2), max(2, balanced, -(-carries // max(1, most_bytes))))
    # A shorter last chunk would be compiled once more.
    return next((n for n in range(chunk, min(length, chunk * 3 // 2)) if length % n == 0), chunk)
