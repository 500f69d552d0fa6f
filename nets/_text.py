"""What the commands print."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ._networks import NETWORKS

_SCORES = "precision", "recall", "f1"
_MOST_CLASSES_IN_MATRIX = 50


def run_text(run: Mapping[str, Any], folder: Path, *, has_budget: bool) -> str:
    lines = _memory_lines(run, has_budget=has_budget) | {
        "A step": f"{1e3 * run['step_seconds']:,.1f} ms, with {run['recomputed_ops']:,} ops "
        f"recomputed and {_mib(run['offloaded_bytes'])} offloaded",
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
            limit = _mib(run["budget_bytes"])
            lines["Peaks"] = f"{', '.join(map(_mib, peaks))} in training, with a limit of {limit}"
        return lines
    budget = f" of a budget of {_mib(run['budget_bytes'])}" if has_budget else ""
    name, peak = "Peak", run.get("worker_peak_bytes", run["peak_bytes"])
    if peak is None:
        name, peak = "Planned peak", run["planned_peak_bytes"]
    lines = {name: f"{_mib(peak)}{budget}; jax.jit needs {_mib(run['jit_bytes'])}"}
    if counts := run.get("staleness_counts"):
        lines["Workers"] = (
            f"{run['workers']:,}, with {run['lost_workers']:,} lost; gradients up to "
            f"{len(counts) - 1:,} updates old, and {run['dropped_gradients']:,} dropped as older"
        )
    return lines


def curve_text(plans: Sequence[Any]) -> str:
    whole = plans[-1]
    rows = [("Budget", "Of jax.jit", "Peak", "Step", "Time", "Recomputed", "Offloaded")]
    rows += [
        (
            _mib(made.budget_bytes),
            f"{made.budget_bytes / whole.jit_bytes:.0%}",
            _mib(made.peak_bytes),
            f"{1e3 * made.seconds:,.1f} ms",
            f"{made.seconds / whole.seconds:.2f}",
            f"{made.recomputed_ops:,} ops",
            _mib(made.offloaded_bytes),
        )
        for made in plans
    ]
    least = plans[0].budget_bytes
    heading = f"The least budget is {_mib(least)} ({least} bytes). Times are predicted.\n"
    return "\n".join([heading, *("".join(f"{cell:>14}" for cell in row) for row in rows)])


def networks_text() -> str:
    rows = [
        (
            name,
            "x".join(map(str, network.image_shape)),
            f"{network.classes:,}",
            f"{network.parameter_count():,}",
            str(network.recipe.batch_size),
            network.recipe.solver,
            f"{network.recipe.rate:g}",
        )
        for name, network in NETWORKS.items()
    ]
    return table([("Network", "Input", "Classes", "Parameters", "Batch", "Solver", "Rate"), *rows])


def scores_text(scores: Mapping[str, Any]) -> str:
    classes = scores["classes"]
    rows = [
        (own["name"], f"{own['images']:,}", *(f"{own[score]:.2%}" for score in _SCORES))
        for own in (*classes, {**scores, "name": "Mean"})
    ]
    matrix = "Add --json for the confusion matrix."
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = [
            (str(label) if own["name"] == str(label) else f"{label} {own['name']}", *map(str, row))
            for label, (own, row) in enumerate(
                zip(classes, scores["confusion_matrix"], strict=True)
            )
        ]
        matrix = "Confusion matrix: rows are the true classes, and columns the predicted.\n"
        matrix += table([("", *map(str, range(len(classes)))), *counts])
    return "\n\n".join(
        [
            f"Accuracy: {scores['accuracy']:.2%} of {scores['images']:,} test images, after "
            f"{scores['steps']:,} steps",
            table([("Class", "Images", "Precision", "Recall", "F1"), *rows]),
            matrix,
        ]
    )


def predictions_text(results: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(
        f"{click.format_filename(result['image'])}: "
        + ", ".join(f"{own['name']} ({own['probability']:.1%})" for own in result["classes"])
        for result in results
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
