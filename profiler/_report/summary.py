"""Makes and reads `summary.json`, which `docs/reference/runs.md` describes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .analysis import Analysis
from .format import Kind
from .json import free_key, to_json
from .plans import ChangedProgram, changed_programs, plan_of
from .refusal import last_refusal
from .schema import is_amount, is_finite, matches
from .steps import find_steps
from .tables import by_line

FORMAT = 1

_MOST_SAMPLES = 2048
_NO_STEP = {"budget_bytes": None, "jit_bytes": None, "offloaded_bytes": 0, "recomputed_ops": 0}
_OPTIONAL = "missing_bytes", "plan_lines"
_SHOWN = {
    **dict.fromkeys(_NO_STEP, is_amount),
    "planned_peak_bytes": is_amount,
    "missing_bytes": is_amount,
    "peak_lines": [{"line": str, "bytes": is_amount}],
    "plan_lines": [{"line": str, "jit_bytes": is_amount, "bytes": is_amount}],
    "changed_programs": [
        dict.fromkeys(ChangedProgram._fields, is_amount) | {"name": str, "line": str}
    ],
    "live_bytes": [is_amount],
    "losses": [{is_finite, None}],
    "confusion_matrix": [[{is_amount, None}]],
    "classes": list,
    "step_seconds": is_amount,
    "test_accuracy": is_amount,
    "validation_accuracy": is_amount,
    "mean_average_precision": is_amount,
}
"""The schema of each key that the page computes with."""


def summarise(
    analysis: Analysis, notes: Mapping[str, Any], peak_bytes: int | None = None
) -> dict[str, Any]:
    summary = to_json(_figures(analysis))
    if peak_bytes is not None:
        summary["peak_bytes"] = peak_bytes
    if analysis.notes.get("unrecorded"):
        summary |= {"peak_bytes": None, "live_bytes": [], "library_scratch_bytes": None}
    for name, value in to_json(dict(notes)).items():
        # A step that is made of several fitted ones knows its own figures best.
        is_figure = name in _NO_STEP and matches(value, {is_amount, None})
        if (name in summary or name in _OPTIONAL) and not is_figure:
            name = free_key(f"noted_{name}", notes)
        summary[name] = value
    return summary


def summary_text(summary: Mapping[str, Any]) -> str:
    lines = (f"  {json.dumps(name)}: {json.dumps(summary[name])}" for name in sorted(summary))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = to_json(json.loads(path.read_bytes()))
    except (ValueError, RecursionError):
        summary = None
    if matches(summary, {"format": int}) and summary["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {summary['format']}, and this Shoehorn reads format {FORMAT}.\n"
            "Upgrade Shoehorn."
        )
    is_unrecorded = matches(summary, {"format": FORMAT, "peak_bytes": None, "live_bytes": ()})
    if not is_unrecorded and not matches(summary, {"format": FORMAT, "peak_bytes": is_amount}):
        raise ValueError(
            f"{path} is damaged, or isn't Shoehorn's.\n"
            "Move it away, and a new one is made if the run has a recording."
        )
    return summary


def malformed(summary: Mapping[str, Any]) -> list[str]:
    """The keys that the page has to leave out. A note may hold anything."""
    return [
        name
        for name, schema in _SHOWN.items()
        if summary.get(name) is not None and not matches(summary[name], schema)
    ]


def _figures(analysis: Analysis) -> dict[str, Any]:
    peak, steps, backend = analysis.peak, find_steps(analysis), analysis.notes.get("backend")
    live, facts = analysis.live[peak.tier] if peak else np.zeros(1, np.int64), _NO_STEP
    if steps and steps.site.program.facts:
        facts = {name: steps.site.program.facts[name] for name in _NO_STEP}
        live = live[max(0, steps.firsts[-1]) : steps.lasts[-1] + 1]
    stride = max(1, -(-len(live) // _MOST_SAMPLES))
    scratch = analysis.levels(Kind.SCRATCH, 0)[1].max(initial=0)
    figures = facts | {
        "format": FORMAT,
        "backend": backend,
        "device": analysis.notes.get("device"),
        "peak_bytes": peak.live_bytes if peak else 0,
        "peak_lines": [
            {"line": group.name, "bytes": group.size}
            for group in by_line(analysis, peak.holdings if peak else [])
        ],
        "changed_programs": [program._asdict() for program in changed_programs(analysis)],
        "library_scratch_bytes": scratch if backend == "cpu" else None,
        "live_bytes": np.maximum.reduceat(live, np.arange(0, len(live), stride)),
    }
    if analysis.ran_out_of_memory and (refusal := last_refusal(analysis)):
        figures["missing_bytes"] = refusal.missing_bytes
    if (plan := plan_of(analysis, steps)) and plan.changes:
        figures["plan_lines"] = [
            {"line": change.name, "jit_bytes": change.before.size, "bytes": change.after.size}
            for change in plan.changes
        ]
    return figures
