"""Looks for the fastest layout of one form of a step.

Evictions, hidden copies, long stages and holes all compete for the same room. So it drafts
schedules that evict down to several margins below it, and takes the fastest one that still fits
once its stages are compiled and its blocks are placed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product

from .._ir import LIBRARY_CALLS, Action, Costs, Graph, Meter, Stage
from .._passes import Algorithms
from ._layout import Draft, Layout

MARGINS = (0.08, 0.04, 0.015, 0.0, 0.12, 0.18, 0.26)
"""Shares of the room. Evictors are compared at the first at which any of them fits."""

Evictor = Callable[[Graph, Sequence[Stage], Costs, int], list[Action] | None]

_KEPT_STATE_SHARES = (0.9, 0.75, 0.5, 0.25, 0)
_EVICTORS_KEPT = 2
_CLOSE_ENOUGH = 0.85
# Past this, the first draft that fits is taken.
_MOST_NODES_SEARCHED = 6000


def ways_to_keep_state(
    graph: Graph, nodes: Sequence[Stage], costs: Costs, room: int, evict: Evictor
) -> list[Graph]:
    """State that stays on the device saves copies, and takes room from all else. Fastest first."""
    whole = [graph.overwrites[new] for new in graph.stored if new not in graph.parts]
    if not whole:
        return [graph]
    reads = Counter(value for node in nodes for value in node.reads)
    state = sorted(whole, key=lambda v: (-reads[v], v))
    seconds, tried = {}, set()
    for share in _KEPT_STATE_SHARES:
        kept, left = set(), room
        for value in state:
            if left - graph.sizes[value] >= (1 - share) * room:
                kept.add(value)
                left -= graph.sizes[value]
        if left not in tried:
            tried.add(left)
            way, cap = replace(graph, streamed=graph.streamed - kept), int(left * (1 - MARGINS[0]))
            if evicted := evict(way, nodes, costs, cap):
                seconds[way] = Draft.of(way, evicted, costs, cap).seconds
    return sorted(seconds, key=seconds.__getitem__) or [graph]


def search(
    graph: Graph,
    starts: Sequence[Sequence[Stage]],
    room: int,
    evictors: Sequence[Evictor],
    meter: Meter,
    algorithms: Algorithms,
) -> Layout | None:
    """`starts` are the nodes, with several choices of algorithms."""
    costs = algorithms.costs

    def draft(nodes: Sequence[Stage], evict: Evictor, margin: float) -> Draft | None:
        aim = int(room * (1 - margin))
        if not (evicted := evict(graph, nodes, costs, aim)):
            return None
        schedule = algorithms.fastest_that_fit(graph, evicted, aim)
        drafted = Draft.of(graph, schedule, costs, int(room * (1 - margin / 3)))
        tighter = partial(Draft.of, graph, schedule, costs, aim)
        return replace(drafted, tighter=tighter) if margin >= MARGINS[0] else drafted

    def drafts_from(nodes: Sequence[Stage]) -> Iterator[Draft]:
        rivals, compared = evictors, False
        for margin in MARGINS:
            found = {evict: drafted for evict in rivals if (drafted := draft(nodes, evict, margin))}
            if found and not compared:
                rivals = sorted(found, key=lambda evict: found[evict].seconds)[:_EVICTORS_KEPT]
                compared = True
            yield from found.values()

    if len(starts[0]) <= _MOST_NODES_SEARCHED:
        return _fastest_that_fits([*chain.from_iterable(map(drafts_from, starts))], room, meter)
    drafts = (
        draft(nodes, evict, margin) for nodes, margin, evict in product(starts, MARGINS, evictors)
    )
    layouts = (drafted.compiled(room, meter, tuned=True) for drafted in drafts if drafted)
    return next((layout for layout in layouts if layout.placement.extent <= room), None)


def _fastest_that_fits(drafts: list[Draft], room: int, meter: Meter) -> Layout | None:
    while drafts:
        best = min(drafts, key=lambda drafted: drafted.seconds)
        drafts.remove(best)
        if best.is_placed:
            layout = best.compiled(room, meter, tuned=True)
            if layout.placement.extent <= room:
                return layout
        # Compiling is dear, so a draft first has to fit by estimate, and still be the fastest.
        elif placed := best.placed(room):
            drafts.append(placed)
        elif best.tighter:
            drafts.append(best.tighter())
    return None


def closer_costs(layout: Layout, costs: Costs, meter: Meter) -> Costs | None:
    """Nodes that XLA fuses run faster in a stage than alone, which leaves less time for copies."""
    timed = meter.seconds(layout.graph, list(layout.costs.seconds), tuned=True)
    expected = sum(layout.costs.seconds[stage] for stage in timed)
    if sum(timed.values()) >= _CLOSE_ENOUGH * expected:
        return None
    fused = {node for node in costs.seconds if node.main.name not in (*LIBRARY_CALLS, "scan")}
    share = sum(costs.seconds[node] for node in fused) / sum(costs.seconds.values())
    overall = sum(timed.values()) / expected
    # They account for the difference as far as they can.
    of_fused = max(overall / 2, 1 - (1 - overall) / share) if share else overall
    of_others = (overall - share * of_fused) / (1 - share) if share < 1 else overall
    seconds = {n: s * (of_fused if n in fused else of_others) for n, s in costs.seconds.items()}
    return replace(costs, seconds=seconds)
