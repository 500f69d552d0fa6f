"""What the commands print."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from .._models import NETWORKS
from .._training import mib_text

_SCORES = "precision", "recall", "f1"
_PRECISIONS = "average_precision", "average_precision_2007"
_MOST_CLASSES_IN_MATRIX = 50


def curve_text(plans: Sequence[Any]) -> str:
    unbudgeted = plans[-1]
    rows = [("Budget", "Of jax.jit", "Peak", "Step", "Time", "Recomputed", "Offloaded")]
    rows += [
        (
            mib_text(plan.budget_bytes),
            f"{plan.budget_bytes / unbudgeted.jit_bytes:.0%}",
            mib_text(plan.peak_bytes),
            f"{1e3 * plan.seconds:,.1f} ms",
            f"{plan.seconds / unbudgeted.seconds:.2f}",
            f"{plan.recomputed_ops:,} ops",
            mib_text(plan.offloaded_bytes),
        )
        for plan in plans
    ]
    least = plans[0].budget_bytes
    heading = f"The least budget is {mib_text(least)} ({least} bytes). Times are predicted.\n"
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
    return _table([("Network", "Input", "Classes", "Parameters", "Batch", "Solver", "Rate"), *rows])


def classifier_scores_text(scores: Mapping[str, Any]) -> str:
    classes = scores["classes"]
    rows = []
    for entry in (*classes, {**scores, "name": "Mean"}):
        percentages = [f"{entry[score]:.2%}" for score in _SCORES]
        rows.append((entry["name"], f"{entry['images']:,}", *percentages))
    matrix = "Add --json for the confusion matrix."
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        matrix = _confusion_text([entry["name"] for entry in classes], scores["confusion_matrix"])
    return "\n\n".join(
        [
            f"Accuracy: {scores['accuracy']:.2%} of {scores['images']:,} test images, after "
            f"{scores['steps']:,} steps",
            _table([("Class", "Images", "Precision", "Recall", "F1"), *rows]),
            matrix,
        ]
    )


def _confusion_text(names: Sequence[str], matrix: Sequence[Sequence[int]]) -> str:
    rows = [("", *map(str, range(len(names))))]
    for label, (name, counts) in enumerate(zip(names, matrix, strict=True)):
        title = name if name == str(label) else f"{label} {name}"
        rows.append((title, *map(str, counts)))
    heading = "Confusion matrix: rows are the true classes, and columns the predicted."
    return f"{heading}\n{_table(rows)}"


def predictions_text(results: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for result in results:
        guesses = [f"{entry['name']} ({entry['probability']:.1%})" for entry in result["classes"]]
        lines.append(f"{click.format_filename(result['image'])}: {', '.join(guesses)}")
    return "\n".join(lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def detector_scores_text(scores: Mapping[str, Any]) -> str:
    classes = scores["classes"]
    mean: dict[str, Any] = {"name": "Mean", "objects": sum(entry["objects"] for entry in classes)}
    mean |= {key: scores[f"mean_{key}"] for key in _PRECISIONS}
    rows = []
    for entry in (*classes, mean):
        precisions = ["-" if entry[key] is None else f"{entry[key]:.3f}" for key in _PRECISIONS]
        rows.append((entry["name"], f"{entry['objects']:,}", *precisions))
    which = f"images of the split {scores['split']}" if scores["split"] else "held-out images"
    return "\n\n".join(
        [
            f"Mean average precision at IoU 0.5: {scores['mean_average_precision']:.3f} on "
            f"{scores['images']:,} {which}, after {scores['steps']:,} steps",
            _table([("Class", "Objects", "AP", "AP 2007"), *rows]),
            "AP is the area under the whole curve, as in VOC since 2010. AP 2007 takes 11 points.",
        ]
    )


def demo_text(results: Sequence[Mapping[str, Any]]) -> str:
    def line(result: Mapping[str, Any]) -> str:
        counts = Counter(entry["name"] for entry in result["objects"])
        found = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return f"{click.format_filename(result['drawn'])}: {found or 'nothing'}"

    return "\n".join(map(line, results))
