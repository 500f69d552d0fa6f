"""Loop fusion: groups tiled operations into loops that take each tile as far as it can go.

A loop starts where the program first comes to a tiled operation. Later ones of the same chain join
it, unless they have to wait for a total or for other heavy work. So the logits of a language model
are made, turned into their gradient and multiplied back a tile at a time, and never made twice.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from ..._ir import CHEAP, LIBRARY_CALLS, LOOPS, Graph, Op, Value
from .axes import Cut

_LONGEST_MOVED_CHAIN = 64


def group_into_loops(
    graph: Graph, cuts: Mapping[Op, Cut], is_wide: bool = False
) -> Iterator[Op | list[Op]]:
    """All operations in an order in which they can run, with those of each tile loop as a list.
    With `is_wide`, heavy work may move up too, if that lets a loop take in more."""
    heavy = frozenset() if is_wide else LIBRARY_CALLS | LOOPS
    chains: dict[int, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if op in cuts:
            chains[cuts[op].chain].append(op)
    waiting = {value: op for op in graph.ops for value in op.outputs}
    done: set[Op] = set()

    def finish(*ops: Op) -> None:
        done.update(ops)
        for value in (value for op in ops for value in op.outputs):
            del waiting[value]

    def with_sources(op: Op) -> Iterator[Op]:
        for value in op.inputs:
            if value in waiting:
                yield from with_sources(waiting[value])
        finish(op)
        yield op

    for op in graph.ops:
        if op in done:
            continue
        if op not in cuts:
            yield from with_sources(op)
            continue
        left = [later for later in chains[cuts[op].chain] if later not in done]
        loop = _worth_joining(_able_to_join(left, cuts, waiting, heavy))
        for value in (value for member in loop for value in member.inputs):
            if value in waiting and waiting[value] not in cuts:
                yield from with_sources(waiting[value])
        finish(*loop)
        yield loop


def _able_to_join(
    ops: list[Op], cuts: Mapping[Op, Cut], waiting: Mapping[Value, Op], heavy: Set[str]
) -> list[Op]:
    can_move: dict[Op, bool] = {}

    def is_available(value: Value, depth: int = 0) -> bool:
        """Whether it is made already, or by light work that may move up, as a mean's gradient."""
        if (op := waiting.get(value)) is None:
            return True
        if op not in can_move:
            can_move[op] = (
                depth < _LONGEST_MOVED_CHAIN
                and not (op in cuts or op.has_effects or op.name in heavy)
                and all(is_available(source, depth + 1) for source in op.inputs)
            )
        return can_move[op]

    able, in_tiles = [], set[tuple[Value, int | None]]()
    for op in ops:
        rule = cuts[op].rule
        if all(place in in_tiles or is_available(place[0]) for place in rule.reads(op)):
            able.append(op)
            in_tiles.update(place for place in rule.writes(op) if place[1] is not None)
    return able


def _worth_joining(able: list[Op]) -> list[Op]:
    """Leaves out cheap work that is unrelated to this loop, for the loop that reads it."""
    chosen, made, read = set(), set[Value](), set[Value]()
    for op in able:
        if op is able[0] or op.name not in CHEAP or not made.isdisjoint(op.inputs):
            chosen.add(op)
            made.update(op.outputs)
    for op in reversed(able):
        if op in chosen or not read.isdisjoint(op.outputs):
            chosen.add(op)
            read.update(op.inputs)
    return [op for op in able if op in chosen]
