"""A split as its user sees it: its stages, and why the others lose."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from .._sizes import format_size, format_time
from .fitted_stage import Footprint
from .layers import Layers
from .prices import Price
from .search import Candidate

_CAUSES = {
    "computing": "computing on each device",
    "waiting": "waiting in the pipeline",
    "sending": "sending between stages",
    "fitting": "recomputing or copying to fit",
    "updating": "adding up gradients and updating",
}


def figures(candidate: Candidate, alone: float) -> dict[str, Any]:
    return {
        "stages": candidate.stages,
        "replicas": candidate.shape.replicas,
        "microbatches": candidate.shape.microbatches,
        "step_seconds": candidate.seconds,
        "speedup": alone / candidate.seconds,
    }


def seconds_by_cause(candidate: Candidate) -> dict[str, float]:
    """Where an average device's time goes. The causes add up to the step's time."""
    prices, turns = candidate.prices, candidate.shape.microbatches
    busy = {
        cause: turns * fmean(getattr(price, cause) for price in prices)
        for cause in ("computing", "sending", "fitting")
    }
    busy["updating"] = max(price.ending for price in prices)
    return busy | {"waiting": max(0, candidate.seconds - sum(busy.values()))}


def reason(loser: Candidate, winner: Candidate) -> str:
    theirs, ours = seconds_by_cause(loser), seconds_by_cause(winner)
    cause = max(_CAUSES, key=lambda cause: theirs[cause] - ours[cause])
    return f"{format_time(theirs[cause] - ours[cause])} more {_CAUSES[cause]}"


def stage_plans(
    candidate: Candidate, layers: Layers, footprints: Sequence[Footprint] | None
) -> list[dict[str, Any]]:
    compiled: Sequence[Footprint | None] = footprints or [None] * candidate.stages
    rows = zip(candidate.cuts, candidate.cuts[1:], candidate.prices, compiled, strict=False)
    return [
        {
            "first_layer": first + 1,
            "last_layer": stop,
            "starts_at": layers.mains[first].describe(),
            "microbatch_seconds": price.seconds,
            "peak_bytes": footprint.peak_bytes if footprint else round(price.peak),
            "offloaded_bytes": footprint.offloaded_bytes if footprint else round(price.offloaded),
            "recomputed_ops": footprint.recomputed_ops if footprint else None,
            "memory_plan": _memory_plan(price, footprint),
        }
        for first, stop, price, footprint in rows
    ]


def _memory_plan(price: Price, footprint: Footprint | None) -> str:
    offloaded = footprint.offloaded_bytes if footprint else price.offloaded
    recomputed = price.recomputed and f"{max(price.recomputed, 0.01):.0%} of its values"
    if footprint:
        ops = footprint.recomputed_ops - footprint.repeated_ops
        recomputed = ops and f"{ops:,} ops"
    parts: list[Any] = [
        price.streams and "streams its state",
        price.repeats and "repeats its forward pass",
        recomputed and f"recomputes {recomputed}",
        offloaded and f"offloads {format_size(offloaded)}",
    ]
    return ", ".join(filter(None, parts)) or "keeps all"


def text(summary: Mapping[str, Any]) -> str:
    stages = [
        (
            str(number),
            f"{own['first_layer']:,}-{own['last_layer']:,}",
            format_time(own["microbatch_seconds"]),
            format_size(own["peak_bytes"]),
            f"{own['memory_plan']}; from the {own['starts_at']}",
        )
        for number, own in enumerate(summary["stage_plans"], 1)
    ]
    others = []
    for other in summary["runners_up"]:
        counts = [f"{other[name]:,}" for name in ("stages", "replicas", "microbatches")]
        seconds, speedup = format_time(other["step_seconds"]), f"{other['speedup']:,.2f}"
        others.append((*counts, seconds, speedup, other["reason"]))
    causes = summary["seconds_by_cause"]
    totals = {
        "Stages": f"{summary['stages']:,}",
        "Replicas": f"{summary['replicas']:,}, on {summary['devices_used']:,} of "
        f"{summary['devices']:,} devices",
        "Microbatches": f"{summary['microbatches']:,} a replica, each of "
        f"{summary['microbatch_size']:,}"
        + ", with batch statistics of its own"
        * summary["changes_batch_statistics"],
        "Predicted step": f"{format_time(summary['step_seconds'])}: "
        + ", ".join(f"{cause} {causes[cause] / summary['step_seconds']:.0%}" for cause in _CAUSES),
        "Speed-up": f"{summary['speedup']:,.2f} over one device with unlimited memory",
        "Peak": f"{format_size(summary['peak_bytes'])} of {format_size(summary['budget_bytes'])}, "
        + ("as compiled here" if summary["compiled"] else "estimated from shapes"),
    }
    blocks = [
        "\n".join(f"{name:<16}{value}" for name, value in totals.items()),
        _table(("Stage", "Layers", "Microbatch", "Peak", "Memory plan"), stages),
    ]
    if others:
        heading = "Stages", "Replicas", "Microbatches", "Step", "Speed-up", "Why it loses"
        blocks.append(_table(heading, others))
    if least := summary["one_stage_needs_bytes"]:
        blocks.append(f"One stage would need {format_size(least)} on each device.")
    return "\n\n".join(blocks)


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    return "\n".join(
        "  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in (heading, *rows)
    )
