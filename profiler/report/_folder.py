"""A run's summary and page. `docs/runs.md` describes the summary."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._analysis import Analysis
from ._files import LABELS, PAGE, RECORDING, SUMMARY, replace
from ._format import Kind
from ._page import render
from ._steps import find_steps
from ._tables import by_line

FORMAT = 1

_MOST_SAMPLES = 2048
_NO_STEP = {"budget_bytes": None, "jit_bytes": None, "offloaded_bytes": 0, "recomputed_ops": 0}


def write_run(folder: Path, analysis: Analysis, notes: Mapping[str, Any], **known: Any) -> None:
    # A step that is made of several fitted ones knows its own figures best.
    known |= {name: notes[name] for name in _NO_STEP if name in notes}
    # JSON has no word for a loss that diverged, so it becomes null.
    text = json.dumps({**notes, **_summarise(analysis), **known}, default=lambda x: x.tolist())
    summary = json.loads(text, parse_constant=lambda _: None)
    lines = (
        f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(summary.items())
    )
    replace(folder / SUMMARY, "{\n" + ",\n".join(lines) + "\n}\n")
    write_page(folder, analysis, summary)


def write_page(folder: Path, analysis: Analysis | None, summary: Mapping[str, Any]) -> None:
    replace(folder / PAGE, render(folder.absolute().name, analysis, summary))


def open_run(folder: Path) -> tuple[Analysis | None, dict[str, Any] | None]:
    """Its recording and its summary. It has at least one of them."""
    has_recording, summary = (folder / RECORDING / LABELS).is_file(), folder / SUMMARY
    if not has_recording and not summary.is_file():
        raise ValueError(
            f"{folder} holds no run.\nName the folder that was given to --out, or to profile()."
        )
    analysis = Analysis.of(folder / RECORDING) if has_recording else None
    return analysis, _read_summary(summary) if summary.is_file() else None


def _read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = json.loads(path.read_bytes())
        version, _ = int(summary["format"]), int(summary["peak_bytes"])
    except (ValueError, TypeError, KeyError):
        mend = "Move it away, and a new one is made if the run has a recording."
        raise ValueError(f"{path} is damaged, or isn't Shoehorn's.\n{mend}") from None
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this Shoehorn reads format {FORMAT}.\n"
            "Upgrade Shoehorn."
        )
    return summary


def _summarise(analysis: Analysis) -> dict[str, Any]:
    peak, steps, backend = analysis.peak, find_steps(analysis), analysis.notes.get("backend")
    live, facts = analysis.live[peak.tier] if peak else np.zeros(1, np.int64), _NO_STEP
    if steps and steps.site.program.facts:
        facts = {name: steps.site.program.facts[name] for name in _NO_STEP}
        live = live[max(0, steps.firsts[-1]) : steps.lasts[-1] + 1]
    stride = max(1, -(-len(live) // _MOST_SAMPLES))
    scratch = analysis.levels(Kind.SCRATCH, 0)[1].max(initial=0)
    return facts | {
        "format": FORMAT,
        "backend": backend,
        "device": analysis.notes.get("device"),
        "peak_bytes": peak.live_bytes if peak else 0,
        "peak_lines": [
            {"line": group.name, "bytes": group.size}
            for group in by_line(analysis, peak.holdings if peak else [])
        ],
        "library_scratch_bytes": scratch if backend == "cpu" else None,
        "live_bytes": np.maximum.reduceat(live, np.arange(0, len(live), stride)),
    }
