"""A finished run's `summary.json`: whether it is whole, and the lines that are printed of it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .processes import ProcessGroup


def run_text(run: Mapping[str, Any], folder: Path, *, has_budget: bool) -> str:
    lines = _memory_lines(run, has_budget=has_budget) | {
        "A step": f"{1e3 * run['step_seconds']:,.1f} ms, with {run['recomputed_ops']:,} ops "
        f"recomputed and {mib_text(run['offloaded_bytes'])} offloaded",
        "Loss": f"{run['losses'][0]:.3f} at first, {run['losses'][-1]:.3f} at step "
        f"{len(run['losses']):,}",
    }
    if "mean_average_precision" in run:
        tested = run["test_split"] or "the held-out images"
        lines["Mean AP"] = f"{run['mean_average_precision']:.3f} at IoU 0.5, on {tested}"
    elif "test_accuracy" in run:
        lines["Test accuracy"] = f"{run['test_accuracy']:.2%}"
    elif "validation_accuracy" in run:
        lines["Validation"] = f"{run['validation_accuracy']:.2%}"
    lines["Report"] = str(folder / "report.html")
    return "\n".join(f"{name:<15}{text}" for name, text in lines.items())


def _memory_lines(run: Mapping[str, Any], *, has_budget: bool) -> dict[str, str]:
    if split := run.get("split"):
        shape = (f"{name} {split[name]:,}" for name in ("stages", "replicas", "microbatches"))
        lines = {"Split": ", ".join(shape)}
        if peaks := run["process_peak_bytes"]:
            limit = mib_text(run["budget_bytes"])
            lines["Peaks"] = (
                f"{', '.join(map(mib_text, peaks))} in training, with a limit of {limit}"
            )
        return lines
    budget = f" of a budget of {mib_text(run['budget_bytes'])}" if has_budget else ""
    name, peak = "Peak", run.get("worker_peak_bytes", run["peak_bytes"])
    if peak is None:
        name, peak = "Planned peak", run["planned_peak_bytes"]
    lines = {name: f"{mib_text(peak)}{budget}; jax.jit needs {mib_text(run['jit_bytes'])}"}
    if counts := run.get("staleness_counts"):
        lines["Workers"] = (
            f"{run['workers']:,}, with {run['lost_workers']:,} lost; gradients up to "
            f"{len(counts) - 1:,} updates old, and {run['dropped_gradients']:,} dropped as older"
        )
    return lines


def finished_summary(
    run: Path, checkpoint: Checkpoint, group: ProcessGroup
) -> dict[str, Any] | None:
    """The run's summary, or None if it is missing, damaged or from before the last resume."""
    settings = checkpoint.settings
    score = "mean_average_precision" if settings.detection else "confusion_matrix"
    try:
        summary = json.loads((run / "summary.json").read_bytes())
        # This raises unless the summary has every field that the command prints.
        run_text(summary, run, has_budget=True)
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ):
        return None
    is_tested = score in summary or group.process_id
    is_whole = len(summary["losses"]) == settings.steps and (run / "report.html").exists()
    return summary if is_tested and is_whole else None


def mib_text(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
