"""Gradient checkpointing for a scan and the scan of its gradient, which both stay loops.

Autodiff has the first stack its residuals for every iteration, and the second read them. Where
those stacks are too large, the first saves less, down to only its carry, and the second computes
the rest again. If even the carries don't fit, they go to the host, or both scans are cut into
chunks. Then only a chunk's first carry is saved, and the chunk is a pair of scans that is planned
in its turn. Those carries go to the host, or only as many are held as fit, by Revolve's schedule.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..._ir import (
    CHEAP,
    Graph,
    Hardware,
    Op,
    Scan,
    Value,
    work,
)
from .revolve import forward_steps

Strategy = Literal["keep", "nest", "offload", "offload more", "nest and offload"]
"""What to do if even the carries don't fit. To nest is to cut the scans into chunks. "offload more"
also offloads the values that take far longer to compute than to copy."""

_COPIES_WORTH_A_VALUE = 4
_LEAST_CHUNKS = 3
_MOST_OVER_REVOLVE = 1.1
"""How many times the fewest steps a chunk length may run. Longer chunks leave fewer slots, but
spare a GPU the waits for each step's predicate."""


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

    @property
    def runs_backwards(self) -> bool:
        """Whether the second scan needs the carries in reverse, as a stack gives them back."""
        return self.forward.reverse != self.backward.reverse

    def step_seconds(self, hardware: Hardware) -> float:
        seconds = 2 * self.stack_bytes(self.forward.inner_carry) / self.forward.length
        seconds /= hardware.bytes_per_second
        for op in self.forward.body.ops:
            if op.equation and op.name not in CHEAP:
                seconds += _seconds(op, hardware) + hardware.kernel_seconds
        return seconds + hardware.kernel_seconds

    def recomputation(self, saved: Iterable[Value]) -> list[Op]:
        """The operations that compute an iteration's residuals from the saved values."""
        return self.forward.ops_between(saved, self.residuals.values(), effects=False)

    def read_by_recomputation(self, saved: Iterable[Value]) -> set[Value]:
        ops = self.recomputation(saved)
        needed = {*self.residuals.values(), *(value for op in ops for value in op.inputs)}
        return needed.difference(value for op in ops for value in op.outputs)

    def needed_of(self, saved: Iterable[Value]) -> frozenset[Value]:
        """Which of the saved values, and of the carry, that recomputation reads."""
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
    """The iterations in a chunk, or 0 for no chunks."""
    slots: int = 0
    """How many of the chunks' carries Revolve holds at once, or 0 if all are held."""
    chunks_on_host: bool = False


def scan_pairs(graph: Graph) -> list[ScanPair]:
    """Pairs each scan with the one that reads most of its residuals. No scan is in two pairs."""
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
    strategy: Strategy,
    host_bytes: int,
) -> Checkpoints | None:
    """Chooses what to save so that the stacks take about `most_bytes`. None changes nothing.

    Args:
        strategy: What happens if even the carries don't fit.
        host_bytes: What may be offloaded.
    """
    scan, body = pair.forward, pair.forward.body
    if pair.residual_bytes <= most_bytes:
        return None
    unrepeatable = [value for op in body.ops if not op.is_repeatable for value in op.outputs]
    least = pair.needed_of(unrepeatable if recompute else pair.residuals.values())
    if pair.stack_bytes(least) <= most_bytes:
        return Checkpoints(pair, _with_costliest_values(pair, least, most_bytes, hardware))

    wanted = (*scan.inner_finals, *pair.residuals.values())
    can_rerun = all(op.is_repeatable for op in scan.ops_between((), wanted, effects=False))
    host_bytes *= pair.runs_backwards and "offload" in strategy
    if recompute and "nest" in strategy and can_rerun and scan.length >= _LEAST_CHUNKS:
        found = _on_host(pair, most_bytes, host_bytes, hardware) if host_bytes else None
        if found := found or _in_chunks(pair, most_bytes, hardware):
            return found
    if strategy == "offload more":
        least = _with_values_worth_a_copy(pair, least, host_bytes, hardware)
    offloaded = frozenset(v for v in least if body.can_offload(v) and not body.is_small(v))
    if 0 < pair.stack_bytes(offloaded) <= host_bytes:
        return Checkpoints(pair, least, offloaded)
    return Checkpoints(pair, least) if pair.stack_bytes(least) < pair.residual_bytes else None


def offloaded_stacks(graph: Graph, stacks: set[Value]) -> list[Checkpoints]:
    """Checkpoints that offload the carries of the loops over chunks that save these stacks."""
    choices = []
    for pair in scan_pairs(graph):
        if not stacks.isdisjoint(pair.residuals):
            saved, body = pair.needed_of(()), pair.forward.body
            large = frozenset(v for v in saved if body.can_offload(v) and not body.is_small(v))
            choices.append(Checkpoints(pair, saved, large))
    return choices


def _with_costliest_values(
    pair: ScanPair, saved: frozenset[Value], most_bytes: int, hardware: Hardware
) -> frozenset[Value]:
    """Also saves what takes longest to compute for its size, while there is memory for it."""
    body, gains = pair.forward.body, {}
    for op in pair.recomputation(saved):
        if op.equation and op.name not in CHEAP:
            size = max(1, body.bytes_of(op.outputs))
            # A saved value is written to its stack, and read from it.
            gains[op] = _seconds(op, hardware) / size - 2 / hardware.bytes_per_second
    for op in sorted(gains, key=gains.__getitem__, reverse=True):
        more = pair.needed_of(saved.union(op.outputs))
        if gains[op] > 0 and pair.stack_bytes(more) <= most_bytes:
            saved = more
    return saved


def _with_values_worth_a_copy(
    pair: ScanPair, saved: frozenset[Value], host_bytes: int, hardware: Hardware
) -> frozenset[Value]:
    """Also saves what is far slower to compute than to copy, as attention over a long sequence
    is."""
    for op in pair.recomputation(saved):
        copy_seconds = pair.forward.body.bytes_of(op.outputs) / hardware.copy_bytes_per_second
        if op.equation and _seconds(op, hardware) > _COPIES_WORTH_A_VALUE * copy_seconds:
            more = pair.needed_of(saved.union(op.outputs))
            saved = more if pair.stack_bytes(more) <= host_bytes else saved
    return saved


def _seconds(op: Op, hardware: Hardware) -> float:
    assert op.equation
    flops, moved = work(op.equation)
    return flops / hardware.flops_per_second + moved / hardware.bytes_per_second


def _in_chunks(pair: ScanPair, most_bytes: int, hardware: Hardware) -> Checkpoints | None:
    """The fastest length of a chunk, among those that run few more steps than the best."""
    length, step = pair.forward.length, pair.step_seconds(hardware)
    carry, row = _carry_bytes(pair), pair.residual_bytes // pair.forward.length
    options = []
    for chunk in _chunk_lengths(pair):
        count = -(-length // chunk)
        # A chunk stacks its residuals, or else its carries, and runs once more.
        for each, passes in ((row, 2), (carry, 3)):
            slots = (most_bytes - (chunk - 1) * each) // carry
            if slots >= count:
                slots, again = 0, 0
            elif slots > 1 and pair.runs_backwards and length % chunk == 0:
                again = forward_steps(count, slots) - count + 1
            else:
                continue
            steps = passes * length + again * chunk
            waits = again + 3 * count * bool(slots)
            seconds = steps * step + waits * hardware.predicate_seconds
            # A shorter last chunk is compiled once more.
            options.append((seconds, length % chunk > 0, steps, chunk, slots))
    if not options:
        return None
    most_steps = _MOST_OVER_REVOLVE * min(option[2] for option in options)
    *_, chunk, slots = min(option for option in options if option[2] <= most_steps)
    return Checkpoints(pair, frozenset(), chunk=chunk, slots=slots)


def _on_host(
    pair: ScanPair, most_bytes: int, host_bytes: int, hardware: Hardware
) -> Checkpoints | None:
    """Chunks whose first carries are offloaded: the longest whose residuals fit, if they take long
    enough to hide a copy, or else the longest whose carries fit."""
    length, carry = pair.forward.length, _carry_bytes(pair)
    copy = hardware.launch_seconds + carry / hardware.copy_bytes_per_second
    least = max(length * carry / host_bytes, 2)
    lengths = [chunk for chunk in _chunk_lengths(pair) if least <= chunk <= most_bytes // carry]
    taped = [chunk for chunk in lengths if chunk * pair.residual_bytes <= most_bytes * length]
    chunks = taped if taped and taped[-1] * pair.step_seconds(hardware) >= copy else lengths
    even = [chunk for chunk in chunks if length % chunk == 0 and 2 * chunk >= chunks[-1]]
    if not chunks:
        return None
    return Checkpoints(pair, frozenset(), chunk=(even or chunks)[-1], chunks_on_host=True)


def _carry_bytes(pair: ScanPair) -> int:
    return max(1, pair.stack_bytes(pair.forward.inner_carry) // pair.forward.length)


def _chunk_lengths(pair: ScanPair) -> list[int]:
    """The divisors of the scan's length, powers of two, and the one that takes the least memory."""
    length = pair.forward.length
    lengths = {1 << power for power in range(length.bit_length())}
    for small in range(1, math.isqrt(length) + 1):
        lengths.update(() if length % small else (small, length // small))
    balanced = length * math.sqrt(_carry_bytes(pair) / max(1, pair.residual_bytes))
    lengths.update((max(1, round(balanced)), math.isqrt(length)))
    return sorted(chunk for chunk in lengths if 2 * chunk <= length + 1)
