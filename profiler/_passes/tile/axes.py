"""Chooses the operations to tile and the axis for each, much as a sharding is propagated.

An axis of the largest value is followed through the operations that touch it, and on through the
other large values that they touch. Those operations are a chain. The best axis is the one that
leaves the least memory untiled, and then the one that moves the fewest bytes. The large values that
are left over start further chains.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..._ir import CHEAP, CONVOLUTION, LIBRARY_CALLS, LOOPS, VIEWS, Graph, Op, Value, once_per_graph
from .control_flow import control_flow_rules
from .rule import TilingRule
from .rules import tiling_rules

_MOST_TILES = 128
_MOST_COPIES_PER_SLICE = 64
_ALIGNMENT = 16
# A convolution with fewer output features takes nearly as long as one with so many.
_THIN = 32
_MOST_CALLS_BETWEEN = 8


class Division(NamedTuple):
    """How an axis is divided into tiles."""

    tiles: int
    """An axis that is shorter than this gets fewer."""
    groups: int = 0
    """If not 0, the axis has so many equal groups that no tile may cut through, such as the
    sequences among a batch's tokens."""

    def spans(self, length: int) -> list[range]:
        """The rows of each tile. All but the last have one length, and so share their code."""
        step = -(-length // self.tiles)
        if self.groups and length % self.groups == 0:
            step = -(-self.groups // self.tiles) * (length // self.groups)
        elif step > 8 * _ALIGNMENT:
            step += -step % _ALIGNMENT
        return [range(start, min(start + step, length)) for start in range(0, length, step)]


class Cut(NamedTuple):
    """How one operation is tiled."""

    rule: TilingRule
    division: Division
    chain: int
    """Identifies the chain that the operation belongs to."""


@dataclass(frozen=True)
class Cuts:
    """How a whole graph is tiled."""

    ops: Mapping[Op, Cut]
    arguments: Mapping[Value, tuple[int, Division]]
    """The arguments that are fetched and overwritten in slices, with the axis."""
    assembled: frozenset[Value]
    """The results that are written in slices."""
    whole: frozenset[Value]
    """The outputs of tiled operations that something needs in one buffer."""

    @property
    def tiles(self) -> int:
        return sum(min(cut.division.tiles, cut.rule.length) for cut in self.ops.values())


@dataclass
class Chain:
    """Connected operations that are tiled together, with the tiled axis of each value."""

    axes: dict[Value, int] = field(default_factory=dict)
    rules: dict[Op, TilingRule] = field(default_factory=dict)


def choose_cuts(graph: Graph, tile_bytes: int) -> Cuts:
    """Aims to leave no value over `tile_bytes`, except those that stay on the device anyway."""
    return CutSearch(graph, tile_bytes, tile_bytes).cuts()


@once_per_graph
def cuts_of_intermediates(graph: Graph, most_bytes: int, finer: int, is_wide: bool) -> Cuts:
    """As `choose_cuts`, but arguments and results stay whole.

    `finer` multiplies the number of tiles, and has smaller values between large ones tiled too.
    `is_wide` tiles all that lies between large values, even the program's own loops and branches.
    """
    cuts = CutSearch(_resident(graph), most_bytes, most_bytes // finer, is_wide).cuts()
    return Cuts(cuts.ops, {}, frozenset(), cuts.whole.union(graph.results))


@once_per_graph
def _resident(graph: Graph) -> Graph:
    return replace(graph, aliases={}, streamed=frozenset())


class CutSearch:
    def __init__(
        self, graph: Graph, most_bytes: int, tile_bytes: int, is_wide: bool = False
    ) -> None:
        self._graph, self._tile_bytes, self._is_wide = graph, tile_bytes, is_wide
        self._makers = graph.makers
        self._readers: dict[Value, list[Op]] = defaultdict(list)
        free = set(graph.given).difference(graph.aliases.values())
        for op in graph.ops:
            for value in dict.fromkeys(op.inputs):
                self._readers[value].append(op)
            if op.name in VIEWS - {"broadcast_in_dim", "copy"} and free.issuperset(op.inputs):
                free.update(op.outputs)
        used = {*self._makers, *self._readers} - free
        self._large = {value for value in used if graph.sizes[value] > most_bytes}
        # Values of half the size are tiled too, such as a large one's copy in half precision.
        # Joining the tiles of one would take twice its size.
        followed = {value for value in used if 2 * graph.sizes[value] > tile_bytes}
        is_finer = tile_bytes < most_bytes
        self._followed = followed & _between(graph, self._large) if is_finer else followed
        self._passed_over = followed - self._followed
        if is_wide:
            self._followed |= _on_paths_between(graph, self._large)
        self._aliased = {**graph.aliases, **{old: new for new, old in graph.aliases.items()}}
        self._results = set(graph.results)
        self._axes: dict[Value, int] = {}
        self._cuts: dict[Op, Cut] = {}

    def cuts(self) -> Cuts:
        graph, divisions = self._graph, dict[Value, Division]()
        for seed in sorted(self._large, key=lambda value: (-graph.sizes[value], value)):
            if seed in self._axes:
                continue
            if chain := self._best_chain(seed):
                division = self._division(chain)
                self._axes |= chain.axes
                divisions |= dict.fromkeys(chain.axes, division)
                if self._is_in_memory(chain):
                    self._cuts |= {
                        op: Cut(rule, division, seed) for op, rule in chain.rules.items()
                    }

        arguments = {v: (self._axes[v], divisions[v]) for v in self._sliced_arguments()}
        assembled = frozenset(v for v in graph.results if self._is_assembled(v, arguments))
        gained = {v for v in self._followed if not self._is_needed_whole(v, assembled)}
        gained = {v for v in gained if v in arguments or self._made_along(v) is not None}
        self._cuts = {
            op: cut
            for op, cut in self._cuts.items()
            if not gained.isdisjoint(op.inputs + op.outputs)
        }
        self._cuts |= self._bridges()
        made = (value for op in self._cuts for value in op.outputs)
        made = (value for value in made if value in graph.read_values)
        whole = frozenset(value for value in made if self._is_needed_whole(value, assembled))
        return Cuts(self._cuts, arguments, assembled, whole)

    def _best_chain(self, seed: Value) -> Chain | None:
        axes = [axis for axis, size in enumerate(self._graph.avals[seed].shape) if size > 1]
        return min((self._follow(seed, axis) for axis in axes), key=self._cost, default=None)

    def _follow(self, seed: Value, axis: int) -> Chain:
        """The chain that grows from tiling `seed` along that axis, through the largest values
        first."""
        sizes, chain = self._graph.sizes, Chain({seed: axis})
        queue = [(-sizes[seed], seed)]

        def visit(value: Value, axis: int | None) -> None:
            is_new = value in self._followed and value not in chain.axes and value not in self._axes
            if is_new and axis is not None:
                chain.axes[value] = axis
                heapq.heappush(queue, (-sizes[value], value))

        def left_whole(op: Op, rule: TilingRule) -> int:
            return max((sizes[value] for value in self._misfits(op, rule, chain)), default=0)

        while queue:
            _, value = heapq.heappop(queue)
            visit(self._aliased.get(value, value), chain.axes[value])
            for op in self._touching(value):
                if op in chain.rules or op in self._cuts:
                    continue
                place = value, chain.axes[value]
                rules = (rule for rule in self._rules_of(op) if place in _places(op, rule))
                rule = min(
                    rules, key=lambda rule: (left_whole(op, rule), -rule.length), default=None
                )
                if rule and left_whole(op, rule) <= sizes[value]:
                    chain.rules[op] = rule
                    for touched in _places(op, rule):
                        visit(*touched)
        return chain

    def _rules_of(self, op: Op) -> list[TilingRule]:
        is_inside = self._is_wide and op.name in LOOPS
        return (control_flow_rules if is_inside else tiling_rules)(self._graph, op)

    def _touching(self, value: Value) -> list[Op]:
        return ([self._makers[value]] if value in self._makers else []) + self._readers[value]

    def _misfits(self, op: Op, rule: TilingRule, chain: Chain) -> Iterator[Value]:
        """The large values that this rule would need whole."""
        for value, axis in _places(op, rule):
            chosen = chain.axes.get(value, self._axes.get(value, axis))
            if value in self._large and (axis is None or axis != chosen):
                yield value

    def _count(self, chain: Chain) -> int:
        places = (place for op, rule in chain.rules.items() for place in _places(op, rule))
        largest = max((self._graph.sizes[v] for v, axis in places if axis is not None), default=0)
        return min(_MOST_TILES, 1 << (-(-largest // self._tile_bytes) - 1).bit_length())

    def _division(self, chain: Chain) -> Division:
        """Keeps to whole groups if it can, since a reshape has to copy a tile that starts inside
        one of the axes that it merges."""
        lengths = [
            self._graph.avals[value].shape[axis]
            for op, rule in chain.rules.items()
            for value, axis in _places(op, rule)
            if op.name == "reshape" and axis is not None and value in self._large
        ]
        count, groups = self._count(chain), math.gcd(*lengths)
        if len(set(lengths)) < 2 or groups < count:
            return Division(count)
        return Division(min(_MOST_TILES, -(-groups // (groups // count))), groups)

    def _cost(self, chain: Chain) -> tuple[int, int, bool, int]:
        """Ranks a chain by its largest untiled value, all untiled bytes, whether it leaves a
        convolution too few features, and the bytes moved."""
        graph, count, moved = self._graph, self._count(chain), 0
        whole = {
            value for op, rule in chain.rules.items() for value in self._misfits(op, rule, chain)
        }
        whole.update(self._rolled(chain))
        left = {}
        for value in self._large.intersection(chain.axes):
            axis = chain.axes[value]
            is_stuck = value in graph.streamed and not _can_be_fetched(graph, value, axis)
            if is_stuck or any(op not in chain.rules for op in self._touching(value)):
                whole.add(value)
            elif (length := graph.avals[value].shape[axis]) < count:
                left[value] = graph.sizes[value] // length
        left |= {value: graph.sizes[value] for value in whole}
        for op, rule in chain.rules.items():
            moved += count * graph.bytes_of(v for v, axis in rule.reads(op) if axis is None)
            moved += 3 * count * graph.bytes_of(v for v, axis in rule.writes(op) if axis is None)
            # Such a statistic is likely to be applied to what it was taken of, in another pass.
            if rule.totals and op.name not in LIBRARY_CALLS and graph.avals[op.outputs[0]].size > 1:
                moved += 2 * graph.bytes_of(op.inputs)
        is_thin = any(
            op.name == CONVOLUTION and rule.operands[0] is None and rule.length < _THIN * count
            for op, rule in chain.rules.items()
        )
        return max(self._tile_bytes, *left.values(), 0), sum(left.values()), is_thin, moved

    def _rolled(self, chain: Chain) -> Iterator[Value]:
        """The large values that are rolled, so that one tile would read both their ends."""
        for op, rule in chain.rules.items():
            if op.name == "concatenate" and rule.halo:
                makers = (self._makers.get(value) for value in op.inputs)
                sliced = [maker.inputs for maker in makers if maker and maker.name == "slice"]
                if len(sliced) > 1 and len(set(sliced)) == 1:
                    yield from self._large.intersection(sliced[0], self._makers)

    def _is_in_memory(self, chain: Chain) -> bool:
        """Whether any of the chain's values would exist in memory. Cheap work between arguments and
        results fuses into one kernel, and has none."""
        graph = self._graph
        return any(
            value in graph.streamed
            or (value in self._makers and any(op.name not in CHEAP for op in self._touching(value)))
            for value in chain.axes
        )

    def _sliced_arguments(self) -> Iterator[Value]:
        graph = self._graph
        for value in graph.arguments:
            if (axis := self._axes.get(value)) is None or not self._is_read_along(value, axis):
                continue
            if value in graph.streamed:
                if _can_be_fetched(graph, value, axis):
                    yield value
            else:
                new = self._aliased[value]
                if self._made_along(new) == axis and self._is_read_along(new, axis):
                    yield value

    def _is_assembled(self, result: Value, arguments: Container[Value]) -> bool:
        if result in self._graph.aliases:
            return self._graph.aliases[result] in arguments
        axis = self._made_along(result)
        is_new = result in self._large and result not in self._graph.slices
        return is_new and axis is not None and self._is_read_along(result, axis)

    def _made_along(self, value: Value) -> int | None:
        op = self._makers.get(value)
        return dict(self._cuts[op].rule.writes(op))[value] if op in self._cuts else None

    def _is_read_along(self, value: Value, axis: int) -> bool:
        return all(
            op in self._cuts
            and all(a == axis for v, a in self._cuts[op].rule.reads(op) if v == value)
            for op in self._readers[value]
        )

    def _is_needed_whole(self, value: Value, assembled: frozenset[Value]) -> bool:
        axis = self._made_along(value) if value in self._makers else self._axes.get(value)
        if axis is None or not self._is_read_along(value, axis):
            return True
        if value in assembled:
            return value in self._aliased and self._axes[self._aliased[value]] != axis
        return value in self._results

    def _bridges(self) -> dict[Op, Cut]:
        """Cuts for the small values between two tiled operations, such as a softmax's sums. If
        those were joined, no tile could go on before all tiles had come that far."""
        found: dict[Op, Cut] = {}
        along: dict[Value, tuple[int | None, Cut]] = {}
        for op in self._graph.ops:
            cut = self._cuts.get(op)
            source = next((value for value in op.inputs if value in along), None)
            is_light = op.name not in LIBRARY_CALLS and not self._passed_over.intersection(
                op.outputs
            )
            if not cut and source is not None and is_light:
                axis, upstream = along[source]
                rules = (w for w in self._rules_of(op) if (source, axis) in w.reads(op))
                if rule := next((rule for rule in rules if not rule.totals), None):
                    cut = found[op] = upstream._replace(rule=rule)
            if cut:
                along |= {v: (axis, cut) for v, axis in cut.rule.writes(op) if axis is not None}

        bridges: dict[Op, Cut] = {}
        for op, cut in reversed(found.items()):
            for value, axis in cut.rule.writes(op):
                for reader in self._readers[value]:
                    later = self._cuts.get(reader) or bridges.get(reader)
                    if (
                        later
                        and later.chain == cut.chain
                        and (value, axis) in later.rule.reads(reader)
                    ):
                        bridges[op] = cut
        return bridges


def _between(graph: Graph, large: set[Value]) -> set[Value]:
    """The large values, and those made between two that are close, as inside a residual block."""
    found, gap, calls = set(large), list[Value](), math.inf
    for op in graph.ops:
        gap += op.outputs
        calls += op.name in LIBRARY_CALLS
        if not large.isdisjoint(op.inputs + op.outputs):
            found.update(gap if calls <= _MOST_CALLS_BETWEEN else op.outputs)
            gap, calls = [], 0
    return found


def _on_paths_between(graph: Graph, large: set[Value]) -> set[Value]:
    after, before = set(large), set(large)
    for op in graph.ops:
        after.update(() if after.isdisjoint(op.inputs) else op.outputs)
    for op in reversed(graph.ops):
        before.update(() if before.isdisjoint(op.outputs) else op.inputs)
    return after & before


def _places(op: Op, rule: TilingRule) -> list[tuple[Value, int | None]]:
    """Each value that the operation reads or writes, with its tiled axis under this rule."""
    return [*rule.reads(op), *rule.writes(op)]


def _can_be_fetched(graph: Graph, value: Value, axis: int) -> bool:
    """Whether a slice takes few enough copies: one for each index along the axes before its own."""
    return math.prod(graph.avals[value].shape[:axis]) <= _MOST_COPIES_PER_SLICE
