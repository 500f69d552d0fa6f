"""Opens the scans whose residuals or bodies are too large to be one operation.

Autodiff makes two scans of one: the first stacks the residuals of all iterations, and the second
reads them backwards. Cut at the same places, the two hand over one piece at a time, and each piece
is a value that can be dropped, made again from the carry before it, or offloaded. Carries are such
values too, so checkpoints nest wherever there is no room to keep them all.

A short scan is unrolled. A long one becomes a bounded number of shorter scans that share their
executables, so neither planning nor compiling grows with its length.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
from jax import lax

from .. import _jax
from .._ir import CHEAP, Builder, Graph, Op, Operand, Value, evaluate, flatten, needed_ops

_PIECES_IN_ROOM = 8
_MOST_PIECES = 128
_MOST_UNROLLED_LAYERS = 64
_MOST_UNROLLED_OPS = 100_000


def open_loops(graph: Graph, room: int, piece_bytes: int = 0) -> Graph:
    """Aims at pieces that take a small part of the room. Without room, they are the finest.

    `piece_bytes` is the size above which values are going to be split, if any are.
    """
    pieces = set[Op]()
    # Unrolling a scan brings out the scans in its body.
    while lengths := _piece_lengths(graph, room, piece_bytes, pieces):
        opener = _Opener(graph)
        for op in graph.ops:
            if op in lengths:
                pieces.update(opener.open(op, lengths[op]))
            else:
                opener.builder.ops.append(op)
        graph = opener.builder.finish(graph)
    return graph


def unroll(graph: Graph, scan: Op) -> Graph:
    """With the scans that read what it stacks, such as that of its gradient."""
    opener, stacked = _Opener(graph), set[Value]()
    for op in graph.ops:
        own = _Scan(op) if op.name == "scan" else None
        if own and (op is scan or any(isinstance(x, Value) and x in stacked for x in own.xs)):
            opener.open(op, 1)
            stacked.update(own.ys)
        else:
            opener.builder.ops.append(op)
    return opener.builder.finish(graph)


class _Scan:
    def __init__(self, op: Op) -> None:
        assert op.equation
        self.equation, self.length = op.equation, op.equation.params["length"]
        self.jaxpr = op.equation.params["jaxpr"]
        self.body = flatten(self.jaxpr)
        self.consts, self.carry, self.xs = _jax.scan_operands(op.equation, op.operands)
        self.finals, self.ys = op.outputs[: len(self.carry)], op.outputs[len(self.carry) :]

    @property
    def inner_bytes(self) -> int:
        """Roughly what one iteration holds, which is much when it accumulates gradients."""
        made = {value for op in self.body.ops if op.name not in CHEAP for value in op.outputs}
        return self.body.bytes_of(made.difference(self.body.results))


def _piece_lengths(graph: Graph, room: int, piece_bytes: int, done: set[Op]) -> dict[Op, int]:
    """For each scan to open, the iterations in a piece. One means that it is unrolled."""
    scans = {op: _Scan(op) for op in graph.ops if op.name == "scan" and op not in done}
    if not scans:
        return {}
    scanned = {x for scan in scans.values() for x in scan.xs if isinstance(x, Value)}
    # No room is less than the largest value that stays whole.
    whole = (v for op in graph.ops if op.name not in CHEAP and op not in scans for v in op.outputs)
    largest = max((graph.sizes[value] for value in (*graph.arguments, *whole)), default=0)
    room = max(room, 1, min(largest, _PIECES_IN_ROOM * piece_bytes or largest))
    to_split = {v for v in scanned - graph.given if 0 < piece_bytes < graph.sizes[v]}
    # Scans of one length are cut alike, so that the pieces of one are those of the next.
    alike: dict[int, dict[Op, _Scan]] = defaultdict(dict)
    for op, scan in scans.items():
        if scan.length and scan.body.holds_only_arrays:
            alike[scan.length][op] = scan

    lengths = {}
    for length, group in alike.items():
        stacked = {
            op: graph.bytes_of(scanned.intersection(s.ys) | to_split.intersection(op.inputs))
            for op, s in group.items()
        }
        chosen = {op for op in group if stacked[op] * _PIECES_IN_ROOM > room}
        iterations = length * room // (_PIECES_IN_ROOM * max(1, *stacked.values()))
        iterations = max(2, iterations, -(-length // _MOST_PIECES))
        if length * sum(len(scan.body.ops) for scan in group.values()) <= _MOST_UNROLLED_OPS:
            heavy = {op for op, s in group.items() if s.inner_bytes > max(room // 2, stacked[op])}
            if (heavy and length <= _MOST_PIECES) or (
                iterations == 2 and length <= _MOST_UNROLLED_LAYERS
            ):
                chosen, iterations = chosen | heavy, 1
        in_pieces: set[Value] = set()
        for op, scan in group.items():
            takes_pieces = not in_pieces.isdisjoint(x for x in scan.xs if isinstance(x, Value))
            if (op in chosen or takes_pieces) and iterations < max(2, length):
                lengths[op] = iterations
                in_pieces.update(scan.ys)
    return lengths


class _Opener:
    def __init__(self, graph: Graph) -> None:
        self.builder = Builder(graph)
        self._pieces: dict[tuple[Value, int], Operand] = {}  # by stacked value and first iteration

    def open(self, op: Op, iterations: int) -> list[Op]:
        """Defines the scan's outputs anew. Returns the shorter scans that it made."""
        builder, scan, first = self.builder, _Scan(op), len(self.builder.ops)
        callers, traced = (scan.equation, *op.callers), dict[Any, _jax.Jaxpr]()

        def call(function: Callable[..., Any], *operands: Operand) -> list[Operand]:
            key = (function, *map(builder.aval_of, operands))
            if key not in traced:
                traced[key] = builder.trace(function, operands, callers)
            return builder.inline(traced[key], operands, callers, as_it_is=True)

        unrolled = iterations == 1
        slicer, runner = cache(_slicer), cache(lambda count: _runner(scan, count))
        starts, carry = range(0, scan.length, iterations), scan.carry
        for start in reversed(starts) if scan.equation.params["reverse"] else starts:
            count = min(iterations, scan.length - start)
            xs = [
                self._pieces[x, start]
                if isinstance(x, Value) and (x, start) in self._pieces
                else call(slicer(count, unrolled), x, builder.index(start))[0]
                for x in scan.xs
            ]
            operands = (*scan.consts, *carry, *xs)
            if unrolled:
                outputs = builder.inline(scan.jaxpr, operands, callers)
            else:
                outputs = call(runner(count), *operands)
            carry, ys = outputs[: len(carry)], outputs[len(carry) :]
            self._pieces |= {(y, start): piece for y, piece in zip(scan.ys, ys, strict=True)}

        finals = zip(carry, scan.finals, strict=True)
        builder.ops += [Op(None, (made,), (final,), callers) for made, final in finals]
        # What nothing reads as a whole is dead code.
        for y in scan.ys:
            call(_stack if unrolled else _concatenate, *(self._pieces[y, at] for at in starts))
            builder.ops[-1].outputs = (y,)
        return [] if unrolled else [made for made in builder.ops[first:] if made.name == "scan"]


def _slicer(count: int, unstack: bool) -> Callable[..., Any]:
    def piece(stacked: jax.Array, start: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(stacked, start, count)
        return lax.squeeze(rows, (0,)) if unstack else rows

    return piece


def _concatenate(*pieces: jax.Array) -> jax.Array:
    return lax.concatenate(pieces, 0)


def _stack(*rows: jax.Array) -> jax.Array:
    return _concatenate(*(lax.expand_dims(row, (0,)) for row in rows))


def _runner(scan: _Scan, count: int) -> Callable[..., Any]:
    """Runs so many iterations. Effects get a scan of their own, so that the rest can be redone."""
    body, parameters = scan.body, scan.equation.params
    pure = needed_ops(body.ops, body.results, effects=False)
    if not all(op.is_repeatable for op in pure):
        pure = list(body.ops)

    def run(ops: Sequence[Op], results: Sequence[Value], operands: Sequence[Any]) -> list[Any]:
        consts, carry, xs = _jax.scan_operands(scan.equation, operands)

        def iteration(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            given = dict(zip(body.arguments, (*consts, *carry, *x), strict=True))
            env = evaluate(ops, {**body.constants, **given})
            outputs = [env[value] for value in results]
            return outputs[: len(carry)], outputs[len(carry) :]

        options = {name: parameters[name] for name in ("reverse", "unroll")}
        carry, ys = lax.scan(iteration, carry, xs, count, **options)
        return [*carry, *ys]

    def piece(*operands: Any) -> list[Any]:
        if len(pure) < len(body.ops):
            run(body.ops, body.results[: len(scan.carry)], operands)
        return run(pure, body.results, operands)

    return piece
