"""Rewrites pairs of scans for the checkpoints that were chosen."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..._ir import (
    Builder,
    Graph,
    Op,
    Saving,
)
from .base import Rewrite
from .checkpoints import Checkpoints, offloaded_stacks
from .chunks import Binomial, InChunks
from .per_iteration import PerIteration


def remat_scans(graph: Graph, choices: Sequence[Checkpoints]) -> Graph:
    if not choices:
        return graph
    rewrites: dict[Op, Callable[[Builder], None]] = {}
    made: list[Rewrite] = []
    for choice in choices:
        kind = Binomial if choice.slots else InChunks if choice.chunk else PerIteration
        rewrite = kind(choice)
        made.append(rewrite)
        rewrites[choice.pair.forward.op] = rewrite.add_forward
        rewrites[choice.pair.backward.op] = rewrite.add_backward
    builder = Builder(graph)
    for op in graph.ops:
        if op in rewrites:
            rewrites[op](builder)
        else:
            builder.ops.append(op)
    savings = (saving for choice in choices for saving in _savings(choice))
    graph = builder.finish(replace(graph, savings=(*graph.savings, *savings)))
    for_host = {value for new in made if new.choice.chunks_on_host for value in new.checkpoints}
    return remat_scans(graph, offloaded_stacks(graph, for_host)) if for_host else graph


def _savings(choice: Checkpoints) -> list[Saving]:
    pair, op = choice.pair, choice.pair.forward.op
    stacked = pair.stack_bytes(choice.saved)
    if choice.chunk:
        count = choice.slots or -(-pair.forward.length // choice.chunk)
        stacked = count * pair.stack_bytes(pair.forward.inner_carry) // pair.forward.length
    recomputed = sum(1 for op in pair.recomputation(choice.saved) if op.equation)
    return [
        Saving("recompute", max(0, pair.residual_bytes - stacked), op, recomputed),
        Saving("offload", pair.stack_bytes(choice.offloaded), op),
    ]
