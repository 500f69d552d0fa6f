"""The passes, in the order in which they run: rewrite, fuse, estimate and schedule.

`_ir.flatten` comes before them, and `emit_jaxpr` after. Each is a pure function of its arguments.
Those include choices, which `planner.py` searches over: the scans' checkpoints, the tiling and the
rematerialisation heuristic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from .._ir import Candidate, Graph, Group, Hardware, Op, Value
from .estimate import estimate_costs
from .fuse import fusion_groups
from .order import order_for_memory
from .overlap import finish_before_callbacks, overlap_copies
from .remat import Heuristic, rematerialise
from .scans import Checkpoints, remat_scans
from .tilings import Tiling, tiled
from .workspace import Algorithms, Kernels, with_algorithms


class Pipeline:
    """The passes before scheduling. Their graphs are cached, since a search asks for them often."""

    def __init__(self, hardware: Hardware, effort: float) -> None:
        self.hardware = hardware
        self.kernels: Kernels = {}
        """The kernels that have been measured. The others are estimated from their shapes."""
        self._remat_scans = cache(remat_scans)
        self._tiled = cache(partial(tiled, hardware=hardware, effort=effort))
        self._fused: dict[Graph, tuple[Graph, list[Group]]] = {}

    def rewrite(
        self, graph: Graph, tiling: Tiling | None, checkpoints: tuple[Checkpoints, ...] = ()
    ) -> Graph:
        """Makes scans save less for their gradients, and then tiles the large values."""
        return self._tiled(self._remat_scans(graph, checkpoints), tiling)

    def fuse(self, graph: Graph) -> tuple[Graph, list[Group]]:
        """Forms the fusion groups and orders them. Neither depends on what is streamed."""
        if graph not in self._fused:
            resident, groups = fusion_groups(with_streamed(graph, frozenset()))
            groups = order_for_memory(resident, groups)
            self._fused[graph] = with_streamed(resident, graph.streamed), groups
        return self._fused[graph]

    def estimate(
        self, graph: Graph, groups: Sequence[Group], bodies: Mapping[Op, Sequence[Candidate]]
    ) -> Algorithms:
        """Gives each group a time and a workspace. A loop's follow from its bodies' plans."""
        costs = estimate_costs(graph, groups, self.hardware, bodies)
        return with_algorithms(graph, costs, self.kernels)


def schedule_groups(
    start: Candidate,
    groups: Sequence[Group],
    algorithms: Algorithms,
    heuristic: Heuristic,
    target_bytes: int,
    to_beat: float,
) -> Candidate | None:
    """Keeps, recomputes or offloads each value, and spends the memory that is left on speed.

    Only copies in flight may use what `start` has free beyond `target_bytes`. Returns None if the
    groups don't fit, or would clearly take longer than `to_beat` seconds.
    """
    graph, costs = start.graph, start.costs
    schedule = rematerialise(graph, groups, costs, target_bytes, heuristic, to_beat)
    if not schedule:
        return None
    schedule = algorithms.fastest_that_fit(graph, schedule, target_bytes)
    schedule = overlap_copies(graph, schedule, costs, start.free_bytes)
    return replace(start, schedule=finish_before_callbacks(schedule))


def with_streamed(graph: Graph, streamed: frozenset[Value]) -> Graph:
    return graph if streamed == graph.streamed else replace(graph, streamed=streamed)
