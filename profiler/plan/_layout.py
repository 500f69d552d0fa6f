"""From a schedule of nodes to a layout: copies, stages and placement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .._ir import (
    Action,
    Copy,
    Costs,
    Graph,
    Meter,
    Move,
    Schedule,
    Stage,
    Value,
    duration,
    edge_bytes,
    memory_profile,
)
from .._passes import overlap_copies
from ._placement import Placement, place
from ._stages import Cutter

_MOST_SPLITTING_ROUNDS = 8


@dataclass(frozen=True, eq=False)
class Layout:
    """All that it takes to run a step in stages."""

    graph: Graph
    schedule: Schedule
    costs: Costs
    """Of the stages. Their times are the sums of their nodes'."""
    placement: Placement
    tuned: bool
    """Whether XLA may try out algorithms, which makes workspaces differ from run to run."""
    recomputed_ops: int
    opened_for: int = 0
    """The room that the graph's loops were opened for."""
    piece_bytes: int = 0
    """The size that its operations were split for, if they were."""
    kept_bytes: int = 0
    """What its graph is given beside the step's arguments: state that could be streamed and stays
    on the device instead, and results that are put together from parts."""
    largest_node: tuple[Stage, int] | None = None
    """With the bytes that it holds beside the given ones."""

    @property
    def extent(self) -> int:
        return self.placement.extent + self.kept_bytes

    @property
    def offloaded(self) -> list[Value]:
        leaving = (a.value for a in self.schedule if isinstance(a, Copy) and a.move is Move.OFFLOAD)
        return [value for value in leaving if value not in self.graph.local_parts]

    @property
    def offloaded_bytes(self) -> int:
        return self.graph.bytes_of(self.offloaded)

    @property
    def stored_bytes(self) -> int:
        """Of the state that lies in the lower tier between calls."""
        return self.graph.bytes_of(self.graph.state_below)


_Workspaces = Callable[[Mapping[Stage, range]], Mapping[Stage, int]]


@dataclass(frozen=True)
class Draft:
    cutter: Cutter
    runs: list[range]
    costs: Costs
    is_placed: bool = False
    """Whether its blocks fit by the estimated workspaces."""
    tighter: Callable[[], "Draft"] | None = None
    """The same evictions, with less room for copies and long stages, and so more for holes."""

    @classmethod
    def of(cls, graph: Graph, evicted: Schedule, costs: Costs, cap: int) -> "Draft":
        cutter = Cutter(graph, overlap_copies(graph, evicted, costs, cap), costs)
        return cls(cutter, cutter.cut_all(cap), costs)

    @cached_property
    def seconds(self) -> float:
        played = duration(self.cutter.graph, self.cutter.schedule, self.costs)
        return played + self.cutter.seconds_lost(self.runs)

    def placed(self, room: int) -> "Draft | None":
        def estimated(stages: Mapping[Stage, range]) -> Mapping[Stage, int]:
            return {stage: self.cutter.estimate_workspace(run) for stage, run in stages.items()}

        runs, placement = self._split_to_fit(room, estimated)
        return replace(self, runs=runs, is_placed=True) if placement.extent <= room else None

    def compiled(self, room: int, meter: Meter, *, tuned: bool) -> Layout:
        cutter, costs, graph = self.cutter, self.costs, self.cutter.graph

        def measure(stages: Mapping[Stage, range]) -> Mapping[Stage, int]:
            return meter.workspaces(graph, list(stages), tuned=tuned)

        def nodes_in(actions: Sequence[Action]) -> list[Stage]:
            return [action for action in actions if isinstance(action, Stage)]

        runs, placement = self._split_to_fit(room, measure)
        stages, nodes = self._stages(runs), nodes_in(cutter.schedule)
        seconds = {
            stage: sum(costs.seconds[n] for n in nodes_in(cutter.schedule[run.start : run.stop]))
            for stage, run in stages.items()
        }
        held = {node: edge_bytes(graph, node) + costs.workspaces[node] for node in nodes}
        once = {node.ops[-1]: len(node.ops) for node in nodes}
        return Layout(
            graph,
            [cutter.merge(run) for run in runs],
            Costs(costs.hardware, seconds, measure(stages)),
            placement,
            tuned,
            recomputed_ops=sum(len(node.ops) for node in nodes) - sum(once.values()),
            largest_node=max(held.items(), key=lambda item: item[1]),
        )

    def _split_to_fit(self, room: int, measure: _Workspaces) -> tuple[list[range], Placement]:
        """Splits the stages that hold the most until the blocks fit. Returns its closest try."""
        cutter, runs, cap, tried = self.cutter, self.runs, room, []
        for _ in range(_MOST_SPLITTING_ROUNDS):
            schedule = [cutter.merge(run) for run in runs]
            workspaces = measure(self._stages(runs))
            placement = place(cutter.graph, schedule, workspaces, room)
            tried.append((runs, placement))
            if placement.extent <= room:
                break
            profile = memory_profile(cutter.graph, schedule, workspaces).tolist()
            if max(profile) <= cap:
                cap = max(profile) - min(placement.extent - room, room // 16)
            split = []
            for run, action, held in zip(runs, schedule, profile, strict=True):
                if isinstance(action, Stage) and len(run) > 1 and held > cap:
                    underestimate = max(0, workspaces[action] - cutter.estimate_workspace(run))
                    # Shaving a node off would leave whatever the estimate misses in place.
                    longest = 2 * len(run) // 3 if underestimate else len(run) - 1
                    split += cutter.cut(run, cap - underestimate // 2, longest)
                else:
                    split.append(run)
            if split == runs:
                break
            runs = split
        return min(tried, key=lambda pair: pair[1].extent)

    def _stages(self, runs: Sequence[range]) -> dict[Stage, range]:
        return {stage: run for run in runs if isinstance(stage := self.cutter.merge(run), Stage)}
