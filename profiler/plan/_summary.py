"""A plan as its user sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._ir import Costs, Graph, Op, Stage, Totals, duration, format_time, memory_profile
from .._sizes import format_size
from ._layout import Layout

# What the host spends on each argument and result, outside the stages.
_SECONDS_PER_ARRAY = 3e-6
_ON_THE_DEVICE = {"prefetch": "read", "offload": "write"}


class Row(NamedTuple):
    action: str
    live_bytes: int
    seconds: float | None
    what: str


@dataclass(frozen=True, kw_only=True)
class Plan(Totals):
    """What one call of a fitted step does. It prints as a table."""

    _piece_bytes: int = 0
    _rows: Sequence[Row] = field(repr=False)

    def __str__(self) -> str:
        lines = [f"{'Action':<10}{'Live':>12}{'Time':>12}  What"]
        for row in self._rows:
            time = "" if row.seconds is None else format_time(row.seconds)
            lines.append(f"{row.action:<10}{format_size(row.live_bytes):>12}{time:>12}  {row.what}")
        tiles = {"Split above": format_size(self._piece_bytes)} if self._piece_bytes else {}
        return "\n".join([*lines, "", *self._total_lines(tiles)])


def summarise_whole(
    budget_bytes: int, jit_bytes: int, graph: Graph, peak_bytes: int, seconds: float
) -> Plan:
    row = Row("run", peak_bytes, seconds, "the whole step, as one executable")
    return Plan(
        budget_bytes=budget_bytes,
        jit_bytes=jit_bytes,
        peak_bytes=peak_bytes,
        seconds=seconds + _host_seconds(graph),
        _rows=[row],
    )


def summarise(budget_bytes: int, jit_bytes: int, layout: Layout, costs: Costs) -> Plan:
    graph, rows = layout.graph, rows_of(layout, costs)
    return Plan(
        budget_bytes=budget_bytes,
        jit_bytes=jit_bytes,
        peak_bytes=max(row.live_bytes for row in rows),
        seconds=duration(graph, layout.schedule, costs) + _host_seconds(graph),
        offloaded_bytes=layout.offloaded_bytes,
        recomputed_ops=layout.recomputed_ops,
        _piece_bytes=layout.piece_bytes,
        _rows=[row for row in rows if row.action not in ("release", "await")],
    )


def rows_of(layout: Layout, costs: Costs, describe: Callable[[Op], str] = Op.describe) -> list[Row]:
    """One for each action."""
    graph, schedule = layout.graph, layout.schedule
    profile = (graph.given_bytes + memory_profile(graph, schedule, costs.workspaces)).tolist()
    makers = {value: op for op in graph.ops for value in op.outputs}
    rows = []
    for action, live in zip(schedule, profile, strict=True):
        if isinstance(action, Stage):
            what = describe(action.main)
            if len(action.ops) > 1:
                what = f"{len(action.ops):,} ops, up to {what}"
            rows.append(Row("run", live, costs.seconds[action], what))
        else:
            maker, part = makers.get(action.value), graph.parts.get(action.value)
            origin = (
                describe(maker) if maker else f"argument {part.array if part else action.value}"
            )
            what = f"{format_size(graph.sizes[action.value])} from {origin}"
            name = action.move.name.lower()
            if action.value in graph.local_parts:
                name = _ON_THE_DEVICE.get(name, name)
            rows.append(Row(name, live, None, what))
    return rows


def _host_seconds(graph: Graph) -> float:
    return _SECONDS_PER_ARRAY * (len(graph.arguments) + len(graph.returned))
