"""A layout as JSON values, and back. Operations go by their places in the prepared graph."""

from dataclasses import asdict, replace
from typing import Any

from .._ir import Action, Copy, Costs, Hardware, Meter, Move, Stage, make_stage
from ._layout import Layout
from ._placement import place
from ._planner import Planner


def to_values(layout: Layout) -> dict[str, Any]:
    places = {op: place for place, op in enumerate(layout.graph.ops)}
    return {
        "opened_for": layout.opened_for,
        "piece_bytes": layout.piece_bytes,
        "streamed": sorted(layout.graph.streamed),
        "kept_bytes": layout.kept_bytes,
        "tuned": layout.tuned,
        "recomputed_ops": layout.recomputed_ops,
        "hardware": asdict(layout.costs.hardware),
        "schedule": [
            {
                "ops": [places[op] for op in a.ops],
                "writes": a.writes,
                "picks": [(places[op], pick) for op, pick in a.picks],
                "seconds": layout.costs.seconds[a],
            }
            if isinstance(a, Stage)
            else {"move": a.move.name, "value": a.value}
            for a in layout.schedule
        ],
    }


def from_values(values: dict[str, Any], planner: Planner, meter: Meter, room: int) -> Layout:
    """Workspaces are asked for again, and blocks placed again: XLA may have picked otherwise."""
    graph = planner.prepare(values["opened_for"], values["piece_bytes"]).graph
    graph = replace(graph, streamed=frozenset(values["streamed"]))
    schedule: list[Action] = []
    seconds = {}
    for action in values["schedule"]:
        if "move" in action:
            schedule.append(Copy(Move[action["move"]], action["value"]))
        else:
            picks = [(graph.ops[at], pick) for at, pick in action["picks"]]
            stage = make_stage(
                graph, (graph.ops[at] for at in action["ops"]), action["writes"], picks
            )
            schedule.append(stage)
            seconds[stage] = action["seconds"]
    workspaces = meter.workspaces(graph, list(seconds), tuned=values["tuned"])
    return Layout(
        graph,
        schedule,
        Costs(Hardware(**values["hardware"]), seconds, workspaces),
        place(graph, schedule, workspaces, room - values["kept_bytes"]),
        **{
            name: values[name]
            for name in ("tuned", "recomputed_ops", "opened_for", "piece_bytes", "kept_bytes")
        },
    )
